//! S3's errors.

use std::borrow::Cow;

use http::StatusCode;
use kantele_runtime::IoError;
use kantele_store::Error as StoreError;

macro_rules! codes {
    ($($name:ident = $status:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        pub enum Code {
            $($name,)*
        }

        impl Code {
            pub fn status(self) -> StatusCode {
                StatusCode::from_u16(match self { $(Self::$name => $status,)* }).expect("they are all valid")
            }
        }
    };
}

codes! {
    AccessDenied = 403,
    AuthorizationHeaderMalformed = 400,
    AuthorizationQueryParametersError = 400,
    BadDigest = 400,
    BucketAlreadyExists = 409,
    BucketAlreadyOwnedByYou = 409,
    BucketNotEmpty = 409,
    EntityTooLarge = 400,
    EntityTooSmall = 400,
    IncompleteBody = 400,
    InternalError = 500,
    InvalidAccessKeyId = 403,
    InvalidArgument = 400,
    InvalidBucketName = 400,
    InvalidDigest = 400,
    InvalidLocationConstraint = 400,
    InvalidPart = 400,
    InvalidPartNumber = 416,
    InvalidPartOrder = 400,
    InvalidRange = 416,
    InvalidRDMAToken = 400,
    InvalidRequest = 400,
    InvalidStorageClass = 400,
    InvalidTag = 400,
    InvalidURI = 400,
    KeyTooLongError = 400,
    MalformedTrailerError = 400,
    MalformedXML = 400,
    MaxMessageLengthExceeded = 400,
    MetadataTooLarge = 400,
    MethodNotAllowed = 405,
    MissingContentLength = 411,
    NoSuchBucket = 404,
    NoSuchBucketPolicy = 404,
    NoSuchCORSConfiguration = 404,
    NoSuchKey = 404,
    NoSuchLifecycleConfiguration = 404,
    NoSuchTagSet = 404,
    NoSuchUpload = 404,
    NotImplemented = 501,
    ObjectLockConfigurationNotFoundError = 404,
    OperationAborted = 409,
    PreconditionFailed = 412,
    RDMATransferFailed = 500,
    RequestHeaderSectionTooLarge = 400,
    RequestTimeout = 400,
    RequestTimeTooSkewed = 403,
    ServerSideEncryptionConfigurationNotFoundError = 404,
    ServiceUnavailable = 503,
    SignatureDoesNotMatch = 403,
    SlowDown = 503,
    StorageFull = 507,
    XAmzContentSHA256Mismatch = 400,
}

#[derive(Clone, Debug)]
pub struct S3Error {
    pub code: Code,
    pub message: Cow<'static, str>,
    pub header: Option<(&'static str, String)>,
    /// A further element of the error document, for clients that act on it.
    pub detail: Option<(&'static str, String)>,
}

pub type Result<T, E = S3Error> = std::result::Result<T, E>;

impl Code {
    pub fn because(self, message: impl Into<Cow<'static, str>>) -> S3Error {
        S3Error {
            code: self,
            message: message.into(),
            header: None,
            detail: None,
        }
    }

    pub fn fail<T>(self, message: impl Into<Cow<'static, str>>) -> Result<T> {
        Err(self.because(message))
    }
}

impl S3Error {
    pub fn with_header(self, name: &'static str, value: impl ToString) -> Self {
        Self {
            header: Some((name, value.to_string())),
            ..self
        }
    }

    pub fn with_detail(self, element: &'static str, value: impl ToString) -> Self {
        Self {
            detail: Some((element, value.to_string())),
            ..self
        }
    }

    pub fn no_such_key() -> Self {
        Code::NoSuchKey.because("The key does not exist")
    }

    pub fn precondition_failed() -> Self {
        Code::PreconditionFailed.because("At least one of the pre-conditions you specified did not hold")
    }

    pub fn over_budget() -> Self {
        Code::SlowDown.because("The target's memory for connections is used up")
    }
}

impl From<StoreError> for S3Error {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::Full | StoreError::HostFull { .. } => Code::StorageFull,
            StoreError::Halted(_) if error.is_host_full() => Code::StorageFull,
            StoreError::Limit { .. } => Code::EntityTooLarge,
            StoreError::TooManyEntries(_) | StoreError::Fragmented => Code::StorageFull,
            StoreError::NoSuchBucket => Code::NoSuchBucket,
            StoreError::BucketExists => Code::BucketAlreadyExists,
            StoreError::BucketNotEmpty => Code::BucketNotEmpty,
            StoreError::NoSuchUpload => Code::NoSuchUpload,
            StoreError::Changed => Code::OperationAborted,
            StoreError::ConditionFailed { object_exists: true } => return Self::precondition_failed(),
            StoreError::ConditionFailed { object_exists: false } => return Self::no_such_key(),
            StoreError::Io {
                cause: IoError::TimedOut,
                ..
            }
            | StoreError::Stranded(_) => Code::ServiceUnavailable,
            StoreError::Damaged { .. } | StoreError::Io { .. } => Code::InternalError,
            StoreError::ReadOnly => Code::AccessDenied,
            StoreError::Halted(_) | StoreError::Displaced { .. } | StoreError::Closed => Code::ServiceUnavailable,
            #[allow(unreachable_patterns)]
            _ => Code::ServiceUnavailable,
        };
        code.because(error.to_string())
    }
}

impl From<kantele_rdma::Error> for S3Error {
    fn from(error: kantele_rdma::Error) -> Self {
        match error {
            kantele_rdma::Error::Stranded(cause) => StoreError::from(cause).into(),
            error => Code::RDMATransferFailed.because(error.to_string()),
        }
    }
}

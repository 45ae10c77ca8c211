//! S3's errors: a code, which decides the HTTP status, and a message that names the cause.

use std::borrow::Cow;
use std::fmt::Display;

use http::StatusCode;

/// How much of a bucket's name or of a key an error repeats. Any valid one fits.
const NAME_ECHO_BYTES_MAX: usize = 1024;

/// Declares [`Code`] from a table of names and HTTP statuses.
macro_rules! codes {
    ($($name:ident = $status:literal,)*) => {
        /// The `Code` of an error document. A variant's name is the text that clients see.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        pub enum Code {
            $($name,)*
        }

        impl Code {
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $(stringify!($name) => Some(Self::$name),)*
                    _ => None,
                }
            }

            pub fn status(self) -> StatusCode {
                let number = match self {
                    $(Self::$name => $status,)*
                };
                StatusCode::from_u16(number).expect("the table has only valid statuses")
            }
        }
    };
}

codes! {
    AccessDenied = 403,
    AccessForbidden = 403,
    AuthorizationHeaderMalformed = 400,
    AuthorizationQueryParametersError = 400,
    BadDigest = 400,
    BadRequest = 400,
    BucketAlreadyExists = 409,
    BucketAlreadyOwnedByYou = 409,
    BucketNotEmpty = 409,
    EntityTooLarge = 400,
    EntityTooSmall = 400,
    IdempotencyParameterMismatch = 400,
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
    NoSuchConfiguration = 404,
    NoSuchCORSConfiguration = 404,
    NoSuchKey = 404,
    NoSuchLifecycleConfiguration = 404,
    NoSuchPublicAccessBlockConfiguration = 404,
    NoSuchTagSet = 404,
    NoSuchUpload = 404,
    NoSuchWebsiteConfiguration = 404,
    NotImplemented = 501,
    ObjectLockConfigurationNotFoundError = 404,
    OperationAborted = 409,
    OwnershipControlsNotFoundError = 404,
    PreconditionFailed = 412,
    QuotaExceeded = 403,
    RDMATransferFailed = 500,
    ReplicationConfigurationNotFoundError = 404,
    RequestHeaderSectionTooLarge = 400,
    RequestTimeout = 400,
    RequestTimeTooSkewed = 403,
    ServerSideEncryptionConfigurationNotFoundError = 404,
    ServiceUnavailable = 503,
    SignatureDoesNotMatch = 403,
    SlowDown = 503,
    StorageFull = 507,
    TooManyBuckets = 400,
    WrongShard = 421,
    XAmzContentSHA256Mismatch = 400,
}

/// Why a request is refused, as its client is told.
#[derive(Clone, Debug)]
pub struct S3Error {
    pub code: Code,
    pub message: Cow<'static, str>,
    /// The name and value of a further header of the response.
    pub header: Option<(&'static str, String)>,
    /// The names and texts of further elements of the error document.
    pub details: Vec<(&'static str, String)>,
}

pub type Result<T, E = S3Error> = std::result::Result<T, E>;

impl Code {
    /// An error with this code.
    pub fn because(self, message: impl Into<Cow<'static, str>>) -> S3Error {
        S3Error {
            code: self,
            message: message.into(),
            header: None,
            details: Vec::new(),
        }
    }

    /// The `Err` of an error with this code.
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

    pub fn with_detail(mut self, element: &'static str, value: impl ToString) -> Self {
        self.details.push((element, value.to_string()));
        self
    }

    /// Adds a sentence to the message.
    pub fn and(self, sentence: impl Display) -> Self {
        Self {
            message: format!("{}. {sentence}", self.message).into(),
            ..self
        }
    }

    /// Names the bucket, key or upload that an error says is missing, unless the error names one already.
    pub fn about(mut self, bucket: &str, key: &str) -> Self {
        if !self.details.is_empty() {
            return self;
        }
        let bucket = cut(bucket, NAME_ECHO_BYTES_MAX);
        let key = cut(key, NAME_ECHO_BYTES_MAX);
        match self.code {
            Code::NoSuchBucket => {
                self.message = format!("{}: {bucket}", self.message).into();
                self.with_detail("BucketName", bucket)
            }
            Code::NoSuchKey | Code::NoSuchUpload => {
                self.message = format!("{}: {bucket}/{key}", self.message).into();
                self.with_detail("BucketName", bucket).with_detail("Key", key)
            }
            code if code.status() == StatusCode::NOT_FOUND => self.with_detail("BucketName", bucket),
            _ => self,
        }
    }

    pub fn no_such_key() -> Self {
        Code::NoSuchKey.because("The key does not exist")
    }

    pub fn precondition_failed() -> Self {
        Code::PreconditionFailed.because("At least one of the pre-conditions you specified did not hold")
    }

    /// The answer to a request that would take connections past `connection_memory_mib`.
    pub fn over_budget() -> Self {
        Code::SlowDown.because("The target's memory for connections is used up; connection_memory_mib sets it")
    }
}

/// The start of a client's text that an error repeats.
pub fn cut(text: &str, bytes_max: usize) -> &str {
    &text[..text.floor_char_boundary(bytes_max)]
}

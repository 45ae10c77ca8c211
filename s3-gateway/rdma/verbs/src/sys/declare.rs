//! Macros that declare C's structures, constants and functions. For the test, each also makes a list of claims: C
//! expressions that are true if the declaration agrees with the headers.

/// Declares structures that are laid out as in C. Each begins with one of these words:
///
/// - `whole`: it has C's size, so it can be made here. Its default is all zeroes.
/// - `prefix`: it ends after the last field that is used, and is only ever reached through the library's pointers.
/// - `opaque`: none of its fields is used.
///
/// A field whose name begins with `_` stands for fields that are not used.
macro_rules! structures {
    ($($(#[$doc:meta])* $kind:ident $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*

            }
            structures!(@default $kind $name);
        )*

        #[cfg(test)]
        pub(super) fn structure_claims() -> Vec<String> {
            use super::conformance::{CType, field_claims, size_claims};
            let mut claims = Vec::new();
            $(
                let name = stringify!($name);
                claims.extend(size_claims(stringify!($kind), name, size_of::<$name>(), align_of::<$name>()));
                $(
                    let offset = std::mem::offset_of!($name, $field);
                    let c_type = <$type>::scalar_name();
                    claims.extend(field_claims(name, stringify!($field), offset, size_of::<$type>(), c_type));
                )*
            )*
            claims
        }

        $(
            #[cfg(test)]
            impl super::conformance::CType for $name {
                fn c_name() -> String {
                    format!("struct {}", stringify!($name))
                }
            }
        )*
    };
    (@default whole $name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the structure holds only numbers and raw pointers, for which zero is valid.
                unsafe { std::mem::zeroed() }
            }
        }
    };
    (@default prefix $name:ident) => {};
    (@default opaque $name:ident) => {};
}

/// Declares constants, which C has as macros or as members of enumerations.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(super) fn constant_claims() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name)),*]
        }
    };
}

/// Declares a library as a table of its functions, and the function `$load`, which loads that table once.
macro_rules! library {
    (
        $table:ident = $load:ident($file:literal);
        $(fn $function:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    ) => {
        pub struct $table {
            $(pub $function: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        impl $table {
            pub(super) fn load(file: &str) -> Result<Self, &'static str> {
                // SAFETY: loading one of rdma-core's libraries runs nothing that harms the process.
                let library = unsafe { libloading::Library::new(file) }.map_err(|_| "is not installed")?;
                Ok(Self {
                    $($function: {
                        // SAFETY: the function has this type, and the table keeps its library loaded.
                        let function = unsafe { library.get(stringify!($function)) };
                        *function.map_err(|_| concat!("is too old to have ", stringify!($function)))?
                    },)*
                    _library: library,
                })
            }
        }

        pub fn $load() -> Result<&'static $table, $crate::error::Error> {
            static TABLE: std::sync::LazyLock<Result<$table, &str>> = std::sync::LazyLock::new(|| $table::load($file));
            TABLE.as_ref().map_err(|problem| $crate::error::Error::NoLibrary { file: $file, problem })
        }

        #[cfg(test)]
        pub(super) fn function_claims() -> Vec<String> {
            use super::conformance::{CType, same_type};
            vec![$(same_type(
                concat!("&", stringify!($function)),
                &<unsafe extern "C" fn($($type),*) $(-> $result)?>::c_name(),
            )),*]
        }
    };
}

pub(super) use {constants, library, structures};

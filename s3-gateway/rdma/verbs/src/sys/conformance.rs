//! Has a C compiler prove that the declarations agree with the system's headers.

use std::ffi::c_void;
use std::fmt::Write as _;
use std::process::{Command, Output};

use super::{cm, dma_buf, mlx5, verbs};

const HEADERS: [&str; 4] = [
    "stddef.h",
    "infiniband/verbs.h",
    "infiniband/mlx5dv.h",
    "rdma/rdma_cma.h",
];

/// A type as C spells it.
pub trait CType {
    fn c_name() -> String;

    /// The C name of a number or a pointer. Other fields are compared only by their place and size.
    fn scalar_name() -> Option<String> {
        None
    }
}

macro_rules! scalars {
    ($($type:ty: $name:literal),*) => {$(
        impl CType for $type {
            fn c_name() -> String {
                $name.into()
            }

            fn scalar_name() -> Option<String> {
                Some(Self::c_name())
            }
        }
    )*};
}
scalars!(u8: "uint8_t", u16: "uint16_t", u32: "uint32_t", u64: "uint64_t", usize: "size_t");
scalars!(i32: "int", isize: "ssize_t", bool: "bool", (): "void", c_void: "void");

impl CType for verbs::Char {
    fn c_name() -> String {
        "char".into()
    }
}

impl CType for libc::sockaddr {
    fn c_name() -> String {
        "struct sockaddr".into()
    }
}

impl<T, const COUNT: usize> CType for [T; COUNT] {
    fn c_name() -> String {
        unreachable!("no function takes an array")
    }
}

impl<T: CType> CType for *mut T {
    fn c_name() -> String {
        format!("{} *", T::c_name())
    }

    fn scalar_name() -> Option<String> {
        Some(Self::c_name())
    }
}

impl<T: CType> CType for *const T {
    fn c_name() -> String {
        format!("const {} *", T::c_name())
    }
}

/// For a pointer to a function, which may be null.
impl<T: CType> CType for Option<T> {
    fn c_name() -> String {
        T::c_name()
    }

    fn scalar_name() -> Option<String> {
        Some(Self::c_name())
    }
}

macro_rules! function_pointers {
    ($(($($argument:ident)*))*) => {$(
        impl<R: CType, $($argument: CType),*> CType for unsafe extern "C" fn($($argument),*) -> R {
            fn c_name() -> String {
                let arguments: &[String] = &[$($argument::c_name()),*];
                let list = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
                format!("{} (*)({list})", R::c_name())
            }
        }
    )*};
}
function_pointers!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F));

pub fn same_type(expression: &str, c_type: &str) -> String {
    format!("__builtin_types_compatible_p(__typeof__({expression}), {c_type})")
}

pub fn size_claims(kind: &str, name: &str, bytes: usize, alignment: usize) -> Vec<String> {
    match kind {
        "whole" if verbs::GROWING_STRUCTURES.contains(&name) => vec![format!("sizeof(struct {name}) <= {bytes}")],
        "whole" => vec![
            format!("sizeof(struct {name}) == {bytes}"),
            format!("_Alignof(struct {name}) == {alignment}"),
        ],
        "prefix" => vec![format!("sizeof(struct {name}) >= {bytes}")],
        _ => Vec::new(),
    }
}

pub fn field_claims(name: &str, field: &str, offset: usize, bytes: usize, c_type: Option<String>) -> Vec<String> {
    if field.starts_with('_') {
        return Vec::new();
    }
    // Rust's `param_conn` is the member `conn` of C's union `param`.
    let field = field.replace("param_conn", "param.conn");
    let member = format!("((struct {name} *)0)->{field}");
    let mut claims = vec![
        format!("offsetof(struct {name}, {field}) == {offset}"),
        format!("sizeof({member}) == {bytes}"),
    ];
    if let Some(c_type) = c_type {
        claims.push(same_type(&member, &c_type));
    }
    claims
}

fn compile(claims: &[String]) -> Output {
    let mut source = String::new();
    for header in HEADERS {
        writeln!(source, "#include <{header}>").unwrap();
    }
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.arg("-fsyntax-only").arg(file.path());
    compiler.output().expect("this test needs a C compiler")
}

#[test]
fn the_declarations_agree_with_the_systems_headers() {
    let claims = [
        verbs::structure_claims(),
        verbs::constant_claims(),
        verbs::function_claims(),
        verbs::extended_context_claims(),
        dma_buf::function_claims(),
        cm::structure_claims(),
        cm::constant_claims(),
        cm::function_claims(),
        mlx5::structure_claims(),
        mlx5::constant_claims(),
        mlx5::function_claims(),
    ];
    let output = compile(&claims.concat());
    assert!(
        output.status.success(),
        "are libibverbs-dev and librdmacm-dev installed?\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_field_at_a_wrong_offset_is_noticed() {
    let output = compile(&field_claims("ibv_mr", "lkey", 0, 4, None));
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("offsetof(struct ibv_mr, lkey) == 0"));
}

#[test]
fn a_library_without_dma_buf_serves_everything_else() {
    let mut source = String::new();
    for claim in verbs::function_claims() {
        let function = claim.split(['&', ')']).nth(1).unwrap();
        if function != "ibv_reg_dmabuf_mr" {
            writeln!(source, "void {function}(void) {{}}").unwrap();
        }
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("old.c"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler
        .current_dir(&folder)
        .args(["-shared", "-fPIC", "old.c", "-o", "old.so"]);
    assert!(compiler.status().unwrap().success());

    let library = folder.path().join("old.so");
    let library = library.to_str().unwrap();
    assert_eq!(verbs::Verbs::load(library).err(), None);
    let problem = dma_buf::DmaBufVerbs::load(library).err();
    assert_eq!(problem, Some("is too old to have ibv_reg_dmabuf_mr"));
}

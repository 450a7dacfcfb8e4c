//! The C header. What macros declare is spelt out for cbindgen, which reads the rest as it is.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use ferrogemm::DType;
use ferrogemm::declarations::{Declaration, OPERATIONS};

use crate::fields::form_of;
use crate::{text_of, update};

static SPELT_OUT: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
    let dtype = |(dtype, doc): (&DType, &&[&str])| {
        format!("{}pub const FG_{dtype}: u32 = {};\n", comment(doc), dtype.row().code)
    };
    let dtypes: String = DType::ALL.iter().zip(DType::DOCS).map(dtype).collect();
    let operations: String =
        OPERATIONS.iter().map(|(name, has_query, declaration)| operation(name, *has_query, declaration)).collect();
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("spelt_out.rs");
    fs::write(&path, dtypes + &operations).unwrap();
    path
});

pub fn bindings() -> cbindgen::Bindings {
    let builder = cbindgen::Builder::new().with_config(cbindgen::Config::from_file("cbindgen.toml").unwrap());
    builder.with_src("src/ffi/mod.rs").with_src(&*SPELT_OUT).with_src("src/abi/nested.rs").generate().unwrap()
}

#[test]
fn the_c_header_is_current() {
    update("include/ferrogemm.h", &text_of(&bindings()));
}

/// Only rustdoc needs a shape in quotes.
fn comment(doc: &[&str]) -> String {
    doc.iter().map(|line| format!("///{}\n", line.replace("`[", "[").replace("]`", "]"))).collect()
}

fn operation(name: &str, has_query: bool, declaration: &Declaration) -> String {
    const HEAD_BYTES: usize = 8 + 64;
    let (mut members, mut bytes) = (String::new(), HEAD_BYTES);
    for field in declaration.fields {
        let form = form_of(field);
        members += &comment(if field.name.ends_with("reserved") { &[" Must be 0."] } else { field.doc });
        members.extend(form.members.iter().map(|(member, c_type)| format!("pub {member}: {c_type},\n")));
        bytes += form.bytes;
    }
    assert_eq!(
        bytes, declaration.size,
        "fg_{name}_args has padding, which a later field could not use: add a Reserved"
    );
    let function = |suffix, last| {
        format!(
            "#[unsafe(no_mangle)]
             pub extern \"C\" fn fg_{name}{suffix}(context: *const fg_context, args: *const fg_{name}_args, {last}) -> fg_status {{}}\n"
        )
    };
    let query = format!("/// The query of fg_{name}.\n{}", function("_query", "info: *mut fg_plan_info"));
    format!(
        "/// The arguments of fg_{name}.
         #[repr(C)]
         pub struct fg_{name}_args {{
             /// sizeof(fg_{name}_args).
             pub struct_size: u64,
             /// Settings for this call.
             pub options: fg_options,
             {members}
         }}
         {}{}{}",
        comment(declaration.doc),
        function("", "stream: *mut c_void"),
        if has_query { &query } else { "" }
    )
}

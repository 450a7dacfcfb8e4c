//! The C header.

use crate::{text_of, update};

#[test]
fn the_c_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/ffi/mod.rs").generate().unwrap();
    update("include/ferrogemm.h", &text_of(&bindings));
}

//! Writes the CUDA, C, C++ and Python forms of what Rust declares, under `make generate`. Otherwise it tests that the
//! committed ones are current.

mod fields;
mod header;
mod kernels;
mod python;
mod wrapper;

use std::{env, fs};

fn update(path: &str, text: &str) {
    let is_current = fs::read_to_string(path).is_ok_and(|committed| committed == text);
    if env::var_os("FERROGEMM_GENERATE").is_none() {
        assert!(is_current, "{path} is out of date: run `make generate`");
    } else if !is_current {
        fs::write(path, text).unwrap();
    }
}

fn text_of(bindings: &cbindgen::Bindings) -> String {
    let mut text = Vec::new();
    bindings.write(&mut text);
    String::from_utf8(text).unwrap()
}

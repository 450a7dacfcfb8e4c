//! The C ABI's functions. The documentation comments here become part of include/ferrogemm.h.
#![allow(non_camel_case_types, clippy::missing_safety_doc, reason = "C names; the header states the rules once")]

mod boundary;
mod context;
mod library;
mod operations;

pub use operations::OPERATIONS;

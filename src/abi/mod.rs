//! The C forms of the arguments. The documentation comments here become part of include/ferrogemm.h.
#![allow(non_camel_case_types, reason = "C names")]

mod field;
mod nested;
mod versioned;

pub(crate) use field::{Field, Name, Reserved, required_layout};
pub(crate) use nested::fg_options;
pub(crate) use versioned::{Versioned, optional_text, read, text_field, write};

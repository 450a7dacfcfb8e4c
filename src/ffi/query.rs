//! The answer of every query.

use std::ffi::c_char;

use super::boundary::{self, Versioned, text_field};
use crate::context::Explanation;
use crate::types::Result;

/// What a query fills in.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_plan_info {
    /// Set it to sizeof(fg_plan_info) before the call.
    pub struct_size: u64,
    /// What fg_options.workspace must hold.
    pub workspace_bytes: u64,
    /// The cost model's estimate; 0 where it has none.
    pub estimated_microseconds: f64,
    /// 1 if the call takes a slower kernel, or more of them, than it would with other types or layouts. `text` says why.
    pub slow: u32,
    /// Always 0.
    pub reserved: u32,
    /// "hopper", "portable", "portable16", "cpu", or "none" when the output is empty.
    pub path: [c_char; 16],
    /// The kernel and its settings. Those of a product are in the form that forces them.
    pub kernel: [c_char; 128],
    /// The plan in words.
    pub text: [c_char; 1024],
}

impl Versioned for fg_plan_info {
    const FIRST_SIZE: usize = 1200;
}

/// A null `info` asks only whether the call is supported.
pub(super) unsafe fn report(explanation: &Explanation, info: *mut fg_plan_info) -> Result<()> {
    let filled = fg_plan_info {
        struct_size: 0,
        workspace_bytes: explanation.workspace_bytes,
        estimated_microseconds: explanation.estimated_microseconds,
        slow: explanation.slow.into(),
        reserved: 0,
        path: text_field(explanation.path),
        kernel: text_field(&explanation.kernel),
        text: text_field(&explanation.text),
    };
    // SAFETY: the caller's duty.
    if info.is_null() { Ok(()) } else { unsafe { boundary::write("info", info, &filled) } }
}

//! A function for each operation, and for each query. tools/generate declares them to cbindgen.

use std::ffi::{c_char, c_void};

use super::boundary::{fg_status, guard};
use super::context::{borrow, fg_context};
use crate::abi::{self, Versioned, text_field};
use crate::arch::Explanation;
use crate::cuda::Stream;
use crate::ops::{Declaration, Declared, arguments, with_operations};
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
unsafe fn report(explanation: &Explanation, info: *mut fg_plan_info) -> Result<()> {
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
    if info.is_null() { Ok(()) } else { unsafe { abi::write("info", info, &filled) } }
}

macro_rules! functions {
    ($($arguments:ident: $run:ident $(, $explain:ident)?;)*) => {
        /// Each with its function's name after `fg_`, and whether it has a query.
        #[doc(hidden)]
        pub const OPERATIONS: &[(&str, bool, Declaration)] =
            &[$((stringify!($run), !stringify!($($explain)?).is_empty(), arguments::$arguments::DECLARATION)),*];

        $(
            #[unsafe(export_name = concat!("fg_", stringify!($run)))]
            unsafe extern "C" fn $run(context: *const fg_context, args: *const c_void, stream: *mut c_void) -> fg_status {
                // SAFETY: the caller's duty.
                guard(concat!("fg_", stringify!($run)), || unsafe {
                    borrow(context)?.$run(&arguments::$arguments::from_c(args)?, Stream(stream))
                })
            }

            $(
                #[unsafe(export_name = concat!("fg_", stringify!($run), "_query"))]
                unsafe extern "C" fn $explain(context: *const fg_context, args: *const c_void, info: *mut fg_plan_info) -> fg_status {
                    // SAFETY: the caller's duty.
                    guard(concat!("fg_", stringify!($run), "_query"), || unsafe {
                        report(&borrow(context)?.$explain(&arguments::$arguments::from_c(args)?)?, info)
                    })
                }
            )?
        )*
    };
}

with_operations!(functions);

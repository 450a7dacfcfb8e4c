use std::ffi::{CString, c_char};
use std::ptr;

use once_cell::sync::Lazy;

use super::boundary::{fg_status, guard};
use crate::types::invalid;

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn fg_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Counts the GPUs. This starts the driver, so do not call it before a fork.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_device_count(count: *mut u32) -> fg_status {
    guard("fg_device_count", || {
        // SAFETY: the caller's duty.
        let count = unsafe { count.as_mut() }.ok_or_else(|| invalid!("count is a null pointer"))?;
        crate::device_count().map(|found| *count = found)
    })
}

/// The name of a GPU kernel in the catalogue, or NULL past the last one. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn fg_kernel_name(index: u32) -> *const c_char {
    static NAMES: Lazy<Vec<CString>> = Lazy::new(|| crate::kernel_names().into_iter().flat_map(CString::new).collect());
    NAMES.get(index as usize).map_or(ptr::null(), |name| name.as_ptr())
}

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use once_cell::sync::Lazy;

use super::boundary::{fg_status, guard};
use crate::arch::kernel_names;
use crate::command::run_command;
use crate::context::device_count;
use crate::types::invalid;

/// The library's version, such as "0.2.0". The string is static.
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
        device_count().map(|found| *count = found)
    })
}

/// The name of a GPU kernel in the catalogue, or NULL past the last one. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn fg_kernel_name(index: u32) -> *const c_char {
    static NAMES: Lazy<Vec<CString>> = Lazy::new(|| kernel_names().into_iter().flat_map(CString::new).collect());
    NAMES.get(index as usize).map_or(ptr::null(), |name| name.as_ptr())
}

/// The smallest extent from `extent` up whose elements fill a multiple of 16 bytes: the pitch that TMA needs.
/// It is -1 unless `extent` is from 0 to 2^62 and `element_bytes` is 1, 2, 4, 8 or 16.
#[unsafe(no_mangle)]
pub extern "C" fn fg_tma_aligned_size(extent: i64, element_bytes: u32) -> i64 {
    let is_valid = (0..=1 << 62).contains(&extent) && element_bytes.is_power_of_two() && element_bytes <= 16;
    if is_valid { (extent as u64).next_multiple_of((16 / element_bytes).into()) as i64 } else { -1 }
}

/// Runs the `ferrogemm` command, for a package that has only the library, and returns its exit status. `arguments` are as
/// those of `main`, and end with NULL. It prints to the standard streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_run_command(arguments: *const *const c_char) -> i32 {
    let mut status = 1;
    guard("fg_run_command", || {
        // SAFETY: the caller's duty.
        let text = |index| unsafe {
            (!arguments.is_null())
                .then(|| *arguments.add(index))
                .filter(|start| !start.is_null())
                .map(|start| CStr::from_ptr(start))
        };
        status = run_command((0..).map_while(text).map(|text| OsStr::from_bytes(text.to_bytes()).into())).into();
        Ok(())
    });
    status
}

//! The one place where errors and panics become statuses.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::types::{Error, ErrorKind, Result};

/// What a call returns. Unless it is FG_OK, fg_last_error says why.
pub type fg_status = i32;
/// Success.
pub const FG_OK: fg_status = 0;
/// The arguments break a rule, on any device.
pub const FG_INVALID: fg_status = 1;
/// The arguments make sense, but this library or this device cannot run them.
pub const FG_UNSUPPORTED: fg_status = 2;
/// There is no usable NVIDIA driver, or no GPU.
pub const FG_NO_DEVICE: fg_status = 3;
/// The driver refused a call, perhaps because other work has faulted or has spoilt a capture.
pub const FG_DRIVER_ERROR: fg_status = 4;
/// A bug in this library.
pub const FG_INTERNAL_ERROR: fg_status = 5;
/// fg_options.workspace is missing, or smaller than the operation's query and fg_last_needed_workspace say.
pub const FG_NEEDS_WORKSPACE: fg_status = 6;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static NEEDED_WORKSPACE: Cell<u64> = const { Cell::new(0) };
}

/// The message of this thread's latest failed call, or "". It stays valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn fg_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The bytes of workspace that this thread's latest failed call needs in all, if it returned FG_NEEDS_WORKSPACE; else 0.
#[unsafe(no_mangle)]
pub extern "C" fn fg_last_needed_workspace() -> u64 {
    NEEDED_WORKSPACE.get()
}

pub(super) fn guard(function: &str, body: impl FnOnce() -> Result<()>) -> fg_status {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return FG_OK,
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Error::new(ErrorKind::Internal, format!("internal error: {}", text.unwrap_or("no message")))
        }
    };
    let message = CString::new(format!("{function}: {error}").replace('\0', " ")).unwrap_or_default();
    _ = LAST_ERROR.try_with(|last| last.replace(message));
    NEEDED_WORKSPACE.set(error.needed_workspace());
    match error.kind() {
        ErrorKind::Invalid => FG_INVALID,
        ErrorKind::Unsupported => FG_UNSUPPORTED,
        ErrorKind::NoDevice => FG_NO_DEVICE,
        ErrorKind::Driver => FG_DRIVER_ERROR,
        ErrorKind::Internal => FG_INTERNAL_ERROR,
        ErrorKind::NeedsWorkspace => FG_NEEDS_WORKSPACE,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard("fg_test", || panic!("broken {}", 7)), FG_INTERNAL_ERROR);
        // SAFETY: fg_last_error returns a C string.
        assert_eq!(unsafe { CStr::from_ptr(fg_last_error()) }, c"fg_test: internal error: broken 7");
        assert_eq!(guard("fg_test", || Ok(())), FG_OK);
    }
}

use std::ffi::c_char;

use super::boundary::{fg_status, guard};
use crate::abi::{self, Versioned, text_field};
use crate::context::{Context, ContextInfo, device_info};
use crate::types::{Path, Result, invalid};

/// Runs on one GPU, in its primary context, which the CUDA runtime and PyTorch use, or in a green context of that.
pub const FG_BACKEND_CUDA: u32 = 0;
/// Runs on host memory, and returns when the work is done. It is never chosen for you.
pub const FG_BACKEND_CPU: u32 = 1;
/// Answers queries as a card of a named model would, and runs nothing. It needs no driver.
pub const FG_BACKEND_MODEL: u32 = 2;

/// The path that the environment variable FERROGEMM_PATH names (hopper, sm120, portable or portable16), or else the card's best.
pub const FG_PATH_DEFAULT: u32 = 0;
/// The kernels that are tuned for compute capability 9.0.
pub const FG_PATH_HOPPER: u32 = 1;
/// The kernels for any card since 8.0. One without FP8 instructions takes FG_PATH_PORTABLE16 in their place.
pub const FG_PATH_PORTABLE: u32 = 2;
/// The same with only the instructions of 8.0, which widens FP8 to 16 bits.
pub const FG_PATH_PORTABLE16: u32 = 3;
/// The kernels for compute capability 12.0 and 12.1, which Hopper can emulate. Making the context runs a few small products,
/// also within a graph capture, and takes FG_PATH_PORTABLE if one is wrong.
pub const FG_PATH_SM120: u32 = 4;

/// Where operations run. Any number of threads may use one at the same time.
pub struct fg_context(Context);

/// The arguments of fg_context_create.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_context_args {
    /// sizeof(fg_context_args).
    pub struct_size: u64,
    /// An FG_BACKEND_ constant.
    pub backend: u32,
    /// FG_BACKEND_CUDA: the GPU's ordinal.
    pub device: u32,
    /// FG_BACKEND_CPU: the most threads that a call uses; 0 for one on each core.
    pub threads: u32,
    /// FG_BACKEND_CUDA and FG_BACKEND_MODEL: an FG_PATH_ constant.
    pub path: u32,
    /// FG_BACKEND_MODEL: "a100", "rtx3090", "l40s", "rtx4090", "h100", "h100pcie", "h20", "h200", "b200", "rtx5090",
    /// "rtxpro6000" or "spark".
    pub model: *const c_char,
}

impl Versioned for fg_context_args {
    const FIRST_SIZE: usize = 32;
}

/// What fg_context_describe and fg_device_describe fill in.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_context_info {
    /// Set it to sizeof(fg_context_info) before the call.
    pub struct_size: u64,
    /// 10 x major + minor; 0 for the CPU.
    pub compute_capability: u32,
    /// 0 for the CPU.
    pub sm_count: u32,
    /// Its kernels: "hopper", "sm120", "portable", "portable16", "cpu", or "none" for a card that is not supported.
    pub path: [c_char; 16],
    /// The card's name, or "CPU".
    pub name: [c_char; 128],
    /// Why a context has not the path that its card should have. Else it is empty.
    pub remark: [c_char; 256],
}

impl Versioned for fg_context_info {
    const FIRST_SIZE: usize = 160;
}

pub(super) unsafe fn borrow<'a>(context: *const fg_context) -> Result<&'a Context> {
    // SAFETY: the caller's duty.
    unsafe { context.as_ref() }.map(|context| &context.0).ok_or_else(|| invalid!("context is a null pointer"))
}

/// Makes a context, which the caller frees with fg_context_destroy. `*context` is set only on success.
/// A card without kernels still gets one: its queries and operations answer FG_UNSUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_context_create(args: *const fg_context_args, context: *mut *mut fg_context) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_context_create", || unsafe {
        let args = abi::read("args", args)?;
        let path = match args.path {
            FG_PATH_DEFAULT => None,
            FG_PATH_HOPPER => Some(Path::Hopper),
            FG_PATH_PORTABLE => Some(Path::Portable),
            FG_PATH_PORTABLE16 => Some(Path::Portable16),
            FG_PATH_SM120 => Some(Path::Sm120),
            other => return Err(invalid!("args.path is {other}, which is no FG_PATH_ constant")),
        };
        if context.is_null() {
            return Err(invalid!("context is a null pointer"));
        }
        let model = || abi::optional_text("args.model", args.model).map(Option::unwrap_or_default);
        let created = match (args.backend, path) {
            (FG_BACKEND_CUDA, None) => Context::cuda(args.device)?,
            (FG_BACKEND_CUDA, Some(path)) => Context::cuda_on_path(args.device, path)?,
            (FG_BACKEND_CPU, None) => Context::cpu(args.threads as usize),
            (FG_BACKEND_CPU, Some(path)) => {
                return Err(invalid!("args.path is {}, but the context is for the CPU", path.name()));
            }
            (FG_BACKEND_MODEL, None) => Context::model(model()?)?,
            (FG_BACKEND_MODEL, Some(path)) => Context::model_on_path(model()?, path)?,
            (other, _) => return Err(invalid!("args.backend is {other}, which is no FG_BACKEND_ constant")),
        };
        context.write(Box::into_raw(Box::new(fg_context(created))));
        Ok(())
    })
}

/// Frees a context and unloads its kernels. Its work must have finished, and graphs that captured its calls must
/// not run again. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_context_destroy(context: *mut fg_context) {
    guard("fg_context_destroy", || {
        // SAFETY: fg_context_create made the box.
        drop((!context.is_null()).then(|| unsafe { Box::from_raw(context) }));
        Ok(())
    });
}

/// Describes the device behind a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_context_describe(context: *const fg_context, info: *mut fg_context_info) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_context_describe", || unsafe { report(&borrow(context)?.info(), info) })
}

/// Describes a GPU without making a context on it, which would take some of its memory. This starts the driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_device_describe(device: u32, info: *mut fg_context_info) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_device_describe", || unsafe { report(&device_info(device)?, info) })
}

unsafe fn report(found: &ContextInfo, info: *mut fg_context_info) -> Result<()> {
    let described = fg_context_info {
        struct_size: 0,
        compute_capability: 10 * found.compute_capability.0 + found.compute_capability.1,
        sm_count: found.sm_count,
        path: text_field(found.path),
        name: text_field(&found.name),
        remark: text_field(&found.remark),
    };
    // SAFETY: the caller's duty.
    unsafe { abi::write("info", info, &described) }
}

/// Loads every kernel now. After this, no call allocates device memory or waits for the GPU. Without it, a kernel
/// loads on first use, which can wait for running kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_preload(context: *const fg_context) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_preload", || unsafe { borrow(context) }?.preload())
}

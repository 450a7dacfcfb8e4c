//! The driver's functions, looked up once. cudarc supplies the types but not the calls: its own wrappers panic on a
//! missing symbol, and return an enum for which an error code newer than the crate is undefined behaviour.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{
    CUcontext, CUdevResource, CUdevResourceType, CUdevice, CUdevice_attribute, CUfunction, CUfunction_attribute,
    CUgreenCtx, CUlaunchConfig, CUmodule, CUpointer_attribute, CUtensorMapDataType, CUtensorMapFloatOOBfill,
    CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use once_cell::sync::OnceCell;

use crate::types::{Error, ErrorKind, Result};

const LIBRARY: &CStr = c"libcuda.so.1";

#[repr(C, align(64))]
#[derive(Clone, Copy, Default)]
pub(super) struct TensorMap(pub [u64; 16]);

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)* $(? $newer:ident($($newer_argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> c_uint,)*
            $(pub(super) $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> c_uint>,)*
        }

        impl Driver {
            fn resolve(library: *mut c_void) -> Result<Self> {
                // SAFETY: the library is open, and each name ends in a zero.
                let find = |name: &str| unsafe { libc::dlsym(library, name.as_ptr().cast()) };
                Ok(Self {$($newer: {
                    let address = find(concat!(stringify!($newer), "\0"));
                    // SAFETY: this is the function's signature in cuda.h, and null is `None`.
                    unsafe { std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($newer_argument),*) -> c_uint>>(address) }
                },)* $($name: {
                    let address = find(concat!(stringify!($name), "\0"));
                    if address.is_null() {
                        let message = concat!("the NVIDIA driver lacks ", stringify!($name), "; one for CUDA 12.0 or later is needed");
                        return Err(Error::new(ErrorKind::NoDevice, message));
                    }
                    // SAFETY: this is the function's signature in cuda.h.
                    unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) -> c_uint>(address) }
                },)*})
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(c_uint, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxGetId(CUcontext, *mut u64);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuStreamGetCtx(*mut c_void, *mut CUcontext);
    cuStreamIsCapturing(*mut c_void, *mut c_uint);
    cuStreamCreate(*mut *mut c_void, c_uint);
    cuStreamSynchronize(*mut c_void);
    cuStreamDestroy_v2(*mut c_void);
    cuMemAlloc_v2(*mut usize, usize);
    cuMemFree_v2(usize);
    cuMemcpyHtoDAsync_v2(usize, *const u8, usize, *mut c_void);
    cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, *mut c_void);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuOccupancyMaxActiveClusters(*mut c_int, CUfunction, *const CUlaunchConfig);
    cuOccupancyMaxPotentialClusterSize(*mut c_int, CUfunction, *const CUlaunchConfig);
    cuPointerGetAttributes(c_uint, *const CUpointer_attribute, *const *mut c_void, u64);
    cuTensorMapEncodeTiled(
        *mut TensorMap, CUtensorMapDataType, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32,
        CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill
    );
    cuTensorMapReplaceAddress(*mut TensorMap, *mut c_void);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *const *const c_void, *mut *mut c_void);
    // These may be absent: green contexts came with CUDA 12.4.
    ? cuStreamGetGreenCtx(*mut c_void, *mut CUgreenCtx);
    ? cuGreenCtxGetDevResource(CUgreenCtx, *mut CUdevResource, CUdevResourceType);
}

/// Calls a driver function, and turns a failure into an error that names it. Needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(super) use call;

static DRIVER: OnceCell<Driver> = OnceCell::new();

impl Driver {
    /// Loads and starts the driver.
    pub fn start() -> Result<&'static Self> {
        let driver = Self::open(0)?;
        // SAFETY: cuInit takes no pointers.
        unsafe { call!(driver, cuInit(0)) }
            .map_err(|error| Error::new(ErrorKind::NoDevice, format!("no usable GPU: {error}")))?;
        Ok(driver)
    }

    /// The driver, if something in this process has loaded it. It is not started.
    pub fn if_loaded() -> Option<&'static Self> {
        Self::open(libc::RTLD_NOLOAD).ok()
    }

    fn open(flags: c_int) -> Result<&'static Self> {
        DRIVER.get_or_try_init(|| {
            // SAFETY: the name is a C string.
            let library = unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW | flags) };
            if library.is_null() {
                return Err(Error::new(ErrorKind::NoDevice, "no NVIDIA driver: libcuda.so.1 cannot be loaded"));
            }
            Self::resolve(library)
        })
    }

    /// The newest CUDA version that the driver runs, as major and minor.
    pub fn version(&self) -> Result<(u32, u32)> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuDriverGetVersion(&mut version))? };
        Ok((version as u32 / 1000, version as u32 % 1000 / 10))
    }

    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuDeviceGetCount(&mut count))? };
        Ok(count as u32)
    }

    pub(super) fn check(&self, function: &str, code: c_uint) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.failure(function, code)) }
    }

    #[cold]
    fn failure(&self, function: &str, code: c_uint) -> Error {
        let mut name = ptr::null();
        // SAFETY: on success the driver points `name` at a static C string.
        let name = unsafe {
            if (self.cuGetErrorName)(code, &mut name) == 0 { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        Error::new(ErrorKind::Driver, format!("{function} failed with {} ({code})", name.to_string_lossy()))
    }
}

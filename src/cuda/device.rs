//! One card: its primary context, and the kernels loaded on it.

use std::ffi::{CString, c_int};
use std::ptr;

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUmodule, CUstreamCaptureMode};
use once_cell::sync::OnceCell;

use super::driver::{Driver, call};
use super::facts::{describe, find};
use super::launch::Grid;
use crate::catalog::auxiliary::Auxiliary;
use crate::catalog::kernel::{Family, KERNELS};
use crate::types::{Error, ErrorKind, Gpu, MAX_CLUSTER, Result, unsupported};

/// The cubins of the products and then the other kernels, compressed; none without the `kernels` feature.
static IMAGES: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

pub(crate) struct Device {
    pub(super) driver: &'static Driver,
    pub ordinal: u32,
    pub gpu: Gpu,
    handle: CUdevice,
    context: CUcontext,
    loaded: Box<[OnceCell<(CUmodule, CUfunction)>]>,
}

// SAFETY: the driver's handles may be used from any thread, and the cells guard the only mutation.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(ordinal: u32) -> Result<Self> {
        if IMAGES.is_empty() {
            return Err(unsupported!("this build has no GPU kernels; build with the `kernels` feature"));
        }
        let (driver, handle) = find(ordinal)?;
        let (gpu, mut context) = (describe(driver, handle)?, ptr::null_mut());
        // SAFETY: the pointer is to a local, and `drop` releases the context.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut context, handle))? };
        let loaded = IMAGES.iter().map(|_| OnceCell::new()).collect();
        let mut device = Self { driver, ordinal, gpu, handle, context, loaded };
        if device.gpu.is_hopper() {
            device.gpu.clusters = device.count_clusters()?;
        }
        Ok(device)
    }

    pub fn preload(&self) -> Result<()> {
        let _current = self.make_current()?;
        (0..IMAGES.len()).try_for_each(|index| self.function(index).map(drop))
    }

    /// Makes our context current until the guard drops, and then restores the caller's.
    pub fn make_current(&self) -> Result<Option<Pushed>> {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the context is retained.
        unsafe {
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current == self.context {
                return Ok(None);
            }
            call!(self.driver, cuCtxPushCurrent_v2(self.context))?;
        }
        Ok(Some(Pushed(self.driver)))
    }

    /// Loads the kernel on first use. Our context must be current.
    pub(super) fn function(&self, index: usize) -> Result<CUfunction> {
        Ok(self.loaded[index].get_or_try_init(|| self.outside_capture(|| self.load(index)))?.1)
    }

    /// Loading and unloading are no stream work, and must not spoil a graph capture that is under way.
    fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = work();
        exchange().and(result)
    }

    fn load(&self, index: usize) -> Result<(CUmodule, CUfunction)> {
        let (product, driver) = (KERNELS.get(index), self.driver);
        let auxiliary = index.checked_sub(KERNELS.len()).and_then(|place| Auxiliary::all().nth(place));
        let kernel = product.map(ToString::to_string).or(auxiliary.map(Auxiliary::name)).unwrap_or_default();
        let is_tuned_product = product.is_some_and(|kernel| kernel.family != Family::General);
        let uses_tma = is_tuned_product || matches!(auxiliary, Some(Auxiliary::IndexerLogits { .. }));
        let most_shared =
            if is_tuned_product { self.gpu.shared_bytes } else { auxiliary.map_or(0, Auxiliary::shared_bytes) };
        let corrupt = || Error::new(ErrorKind::Internal, format!("the embedded kernel {kernel} is corrupt"));
        let cubin = miniz_oxide::inflate::decompress_to_vec_zlib(IMAGES[index]).map_err(|_| corrupt())?;
        let name = CString::new(format!("fg_{kernel}")).map_err(|_| corrupt())?;
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and the module is unloaded once at most.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            let mut prepare = || {
                call!(driver, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
                if most_shared > 0 {
                    call!(
                        driver,
                        cuFuncSetAttribute(
                            function,
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                            most_shared as c_int
                        )
                    )?;
                }
                if !uses_tma {
                    return Ok(());
                }
                // Kernels can share an SM only if they divide it between L1 and shared memory alike.
                call!(driver, cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
            };
            prepare().inspect_err(|_| _ = (driver.cuModuleUnload)(module))?;
        }
        Ok((module, function))
    }

    fn count_clusters(&self) -> Result<[u32; MAX_CLUSTER as usize + 1]> {
        let _current = self.make_current()?;
        let index = KERNELS.iter().position(|kernel| kernel.family == Family::Narrow).unwrap_or_default();
        let function = self.function(index)?;
        let mut counts = self.gpu.clusters;
        for size in 2..=MAX_CLUSTER {
            // All of the shared memory, so that each block takes a whole SM.
            let (threads, shared_bytes) = (KERNELS[index].threads(), self.gpu.shared_bytes);
            let grid = Grid { blocks: size * self.gpu.sms, threads, cluster: size, shared_bytes, dependent: false };
            let mut count = 0;
            // SAFETY: the pointers are to locals.
            grid.with_config(ptr::null_mut(), |config| unsafe {
                call!(self.driver, cuOccupancyMaxActiveClusters(&mut count, function, config))
            })?;
            counts[size as usize] = count as u32;
        }
        Ok(counts)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Failures are ignored: at exit, the driver may be gone already.
        _ = self.outside_capture(|| {
            let _current = self.make_current()?;
            let mut modules = self.loaded.iter().filter_map(OnceCell::get);
            // SAFETY: we loaded the module, and its context is current.
            modules.try_for_each(|&(module, _)| unsafe { call!(self.driver, cuModuleUnload(module)) })
        });
        // SAFETY: `open` retained it.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.handle) };
    }
}

pub(crate) struct Pushed(&'static Driver);

impl Drop for Pushed {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: the guard exists only while our push is on top of this thread's stack.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut popped) };
    }
}

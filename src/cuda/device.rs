//! One card: its primary context, and the kernels loaded on it.

use std::ffi::{CString, c_int};
use std::ptr;

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::cudaError_enum::{CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_INVALID_CLUSTER_SIZE};
use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUmodule, CUstreamCaptureMode};
use once_cell::sync::OnceCell;

use super::config::with_config;
use super::driver::{Driver, call};
use super::facts::{describe, find};
use crate::arch::{self, AUXILIARY_STATIC_BYTES, Grid};
use crate::spec::program::{Image, Shared};
use crate::spec::target::{Needs, Target};
use crate::types::{Error, ErrorKind, Gpu, MAX_CLUSTER, Path, Result, invalid, unsupported};

/// In the order of their names; none without the `kernels` feature.
static IMAGES: &[Image] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// Unlike a cubin, PTX needs a driver as new as its compiler.
const PTX_DRIVER: (u32, u32) = (12, 9);
/// Graphs have edges for dependent launches only since then, and any call may be captured.
const DEPENDENT_LAUNCH_DRIVER: (u32, u32) = (12, 3);

pub(crate) struct Device {
    pub(super) driver: &'static Driver,
    pub ordinal: u32,
    pub gpu: Gpu,
    pub(super) handle: CUdevice,
    pub(super) context: CUcontext,
    /// A reset of the device keeps the context's handle, but destroys our kernels and changes this.
    context_id: u64,
    /// Whether our kernels can wait for the one before them, and so may start early.
    pub(super) has_dependent_launch: bool,
    /// In the order of `IMAGES`.
    loaded: Box<[OnceCell<(CUmodule, CUfunction)>]>,
}

// SAFETY: the driver's handles may be used from any thread, and the cells guard the only mutation.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(ordinal: u32, path: Option<Path>) -> Result<Self> {
        if IMAGES.is_empty() {
            return Err(unsupported!("this build has no GPU kernels; build with the `kernels` feature"));
        }
        let (driver, handle) = find(ordinal)?;
        let (gpu, mut context) = (describe(driver, handle)?.on_path(path)?, ptr::null_mut());
        let (target, version) = (gpu.target(), driver.version()?);
        if target.is_some()
            && IMAGES.iter().any(|image| image.needs == Needs::Fp8IfPresent && binary_of(image, &gpu).is_none())
        {
            let ((major, minor), name) = (gpu.capability, &gpu.name);
            return Err(unsupported!(
                "{name} has compute capability {major}.{minor}, which FERROGEMM_ARCHITECTURES left out of this build"
            ));
        }
        if target.is_some_and(Target::is_ptx) && version < PTX_DRIVER {
            let ((major, minor), name) = (version, &gpu.name);
            return Err(unsupported!(
                "{name} takes these kernels as PTX, which needs a driver for CUDA 12.9, not {major}.{minor}"
            ));
        }
        // SAFETY: the pointer is to a local, and `drop` releases the context.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut context, handle))? };
        let loaded = IMAGES.iter().map(|_| OnceCell::new()).collect();
        let has_dependent_launch =
            target.is_some_and(Target::has_dependent_launch) && version >= DEPENDENT_LAUNCH_DRIVER;
        let mut device = Self { driver, ordinal, gpu, handle, context, context_id: 0, has_dependent_launch, loaded };
        // SAFETY: the pointer is to a local, and the context is retained.
        unsafe { call!(driver, cuCtxGetId(context, &mut device.context_id))? };
        if device.gpu.has_clusters() {
            device.gpu.clusters = device.count_clusters()?;
        }
        Ok(device)
    }

    pub fn preload(&self) -> Result<()> {
        self.current_context()?;
        let mut runnable = IMAGES.iter().filter(|image| match image.needs {
            Needs::Any | Needs::Fp8IfPresent => true,
            Needs::Sm90 => self.gpu.path == Some(Path::Hopper),
            Needs::Sm120 => self.gpu.path == Some(Path::Sm120),
        });
        runnable.try_for_each(|image| self.function(image.name).map(drop))
    }

    /// Makes our context current until the guard drops, and then restores the caller's.
    pub(super) fn make_current(&self) -> Result<Option<Pushed>> {
        (self.current_context()? != self.context).then(|| self.push()).transpose()
    }

    /// It fails if ours is gone.
    pub(super) fn current_context(&self) -> Result<CUcontext> {
        let (mut current, mut id) = (ptr::null_mut(), 0);
        // SAFETY: the pointers are to locals, and the context is retained.
        unsafe {
            let code = (self.driver.cuCtxGetId)(self.context, &mut id);
            if code == CUDA_ERROR_CONTEXT_IS_DESTROYED as u32 || (code == 0 && id != self.context_id) {
                return Err(invalid!("GPU {} was reset after this context was made; make a new one", self.ordinal));
            }
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
        }
        Ok(current)
    }

    pub(super) fn push(&self) -> Result<Pushed> {
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.context)) }.map(|()| Pushed(self.driver))
    }

    /// Loads the kernel on first use, into the primary context, whose kernels its green contexts share.
    pub(super) fn function(&self, name: &str) -> Result<CUfunction> {
        let index = IMAGES.binary_search_by_key(&name, |image| image.name).map_err(|_| corrupt(name))?;
        let load = || {
            let _current = self.make_current()?;
            self.outside_capture(|| self.load(&IMAGES[index]))
        };
        Ok(self.loaded[index].get_or_try_init(load)?.1)
    }

    /// Loading and unloading are no stream work, and must not spoil a graph capture that is under way.
    pub(super) fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = work();
        exchange().and(result)
    }

    fn load(&self, kernel: &Image) -> Result<(CUmodule, CUfunction)> {
        let (driver, most_shared) = (
            self.driver,
            match kernel.shared {
                Shared::Stages => self.gpu.shared_bytes,
                Shared::UpTo(bytes) => bytes.min(self.gpu.shared_bytes - AUXILIARY_STATIC_BYTES),
            },
        );
        let image =
            binary_of(kernel, &self.gpu).and_then(|binary| miniz_oxide::inflate::decompress_to_vec_zlib(binary).ok());
        let (image, name) =
            image.zip(CString::new(format!("fg_{}", kernel.name)).ok()).ok_or_else(|| corrupt(kernel.name))?;
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and the module is unloaded once at most.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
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
                if kernel.shared != Shared::Stages {
                    return Ok(());
                }
                // Kernels can share an SM only if they divide it between L1 and shared memory alike.
                call!(driver, cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
            };
            prepare().inspect_err(|_| _ = (driver.cuModuleUnload)(module))?;
        }
        Ok((module, function))
    }

    /// For the driver's queries about clusters: a launch that has all of the shared memory, so each block takes an SM.
    pub(super) fn whole_sm_kernel(&self, cluster: u32) -> Result<(CUfunction, Grid)> {
        /// Every size of cluster divides it.
        const BLOCKS: u32 = 840;
        let ((name, threads), shared_bytes) = (arch::whole_sm_kernel(&self.gpu), self.gpu.shared_bytes);
        Ok((self.function(&name)?, Grid { blocks: BLOCKS, threads, cluster, shared_bytes, dependent: false }))
    }

    fn count_clusters(&self) -> Result<[u32; MAX_CLUSTER as usize + 1]> {
        let _current = self.make_current()?;
        let mut counts = self.gpu.clusters;
        for size in 2..=MAX_CLUSTER {
            let (function, grid) = self.whole_sm_kernel(size)?;
            let mut count = 0;
            // SAFETY: the pointers are to locals.
            let code = with_config(&grid, ptr::null_mut(), |config| unsafe {
                (self.driver.cuOccupancyMaxActiveClusters)(&mut count, function, config)
            });
            // A small MIG slice may not have clusters this large.
            if code != CUDA_ERROR_INVALID_CLUSTER_SIZE as u32 {
                self.driver.check("cuOccupancyMaxActiveClusters", code)?;
            }
            counts[size as usize] = count as u32;
        }
        Ok(counts)
    }
}

fn binary_of(image: &Image, gpu: &Gpu) -> Option<&'static [u8]> {
    let wanted = gpu.target()?.binary_for(image.needs)?;
    image.binaries.iter().find(|(target, _)| *target == wanted).map(|(_, binary)| *binary)
}

fn corrupt(kernel: &str) -> Error {
    Error::new(ErrorKind::Internal, format!("the embedded kernel {kernel} is missing or corrupt"))
}

impl Drop for Device {
    fn drop(&mut self) {
        // Failures are ignored: the device may have been reset, and at exit the driver may be gone.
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

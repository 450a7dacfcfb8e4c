//! Finds the CUDA context that a call's stream belongs to, and the SMs that it may use.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use cudarc::driver::sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
use cudarc::driver::sys::{CUdevResource, CUgreenCtx};

use super::config::with_config;
use super::device::{Device, Pushed};
use super::driver::call;
use crate::types::{MAX_CLUSTER, Options, Result, unsupported};

/// Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` are the handles up to this one.
const LAST_DEFAULT_STREAM: usize = 2;

/// A `CUstream`, which is also a `cudaStream_t`.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub *mut c_void);

impl Stream {
    /// The legacy default stream. A CPU context ignores the stream.
    pub const DEFAULT: Self = Self(ptr::null_mut());
}

impl Device {
    /// Makes a context current in which our kernels are ordered as `stream` says, until the guard drops. The options that
    /// it returns keep within that stream's SMs.
    pub fn enter<'a>(&self, stream: Stream, options: &Options<'a>) -> Result<(Option<Pushed>, Options<'a>)> {
        let is_default = stream.0.addr() <= LAST_DEFAULT_STREAM;
        let current = self.current_context()?;
        // A default stream is that of the current context, if that is on this GPU.
        let keeps_current =
            current == self.context || (is_default && !current.is_null() && self.is_current_device()?);
        let guard = if keeps_current { None } else { Some(self.push()?) };
        let mut owner = if keeps_current { current } else { self.context };
        if !is_default {
            // SAFETY: the pointer is to a local.
            unsafe { call!(self.driver, cuStreamGetCtx(stream.0, &mut owner))? };
        }
        match self.green_context(stream)? {
            Some(green) => Ok((guard, self.within(green, stream, options)?)),
            None if owner == self.context => Ok((guard, *options)),
            None => Err(unsupported!(
                "{} is not the primary context of GPU {}, or a green context of it; use cuDevicePrimaryCtxRetain in place of cuCtxCreate",
                if is_default {
                    "the stream is a default one, and the current CUDA context"
                } else {
                    "the stream's CUDA context"
                },
                self.ordinal
            )),
        }
    }

    fn is_current_device(&self) -> Result<bool> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuCtxGetDevice(&mut device))? };
        Ok(device == self.handle)
    }

    fn green_context(&self, stream: Stream) -> Result<Option<CUgreenCtx>> {
        let Some(get_green_context) = self.driver.cuStreamGetGreenCtx else { return Ok(None) };
        let mut green = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        self.driver.check("cuStreamGetGreenCtx", unsafe { get_green_context(stream.0, &mut green) })?;
        Ok((!green.is_null()).then_some(green))
    }

    fn within<'a>(&self, green: CUgreenCtx, stream: Stream, options: &Options<'a>) -> Result<Options<'a>> {
        let get_resource = self.driver.cuGreenCtxGetDevResource.expect("it came with cuStreamGetGreenCtx");
        // The second is room for the longer structs of later drivers.
        let mut resource = MaybeUninit::<[CUdevResource; 2]>::zeroed();
        let resource = resource.as_mut_ptr().cast::<CUdevResource>();
        // SAFETY: the pointer is to a local, which the driver fills with the member that was asked for.
        let sms = unsafe {
            self.driver.check("cuGreenCtxGetDevResource", get_resource(green, resource, CU_DEV_RESOURCE_TYPE_SM))?;
            (*resource).__bindgen_anon_1.sm.smCount
        };
        let mut largest = 1;
        if self.gpu.has_clusters() {
            let (function, grid) = self.whole_sm_kernel(1)?;
            // SAFETY: the pointers are to locals.
            with_config(&grid, stream.0.cast(), |config| unsafe {
                call!(self.driver, cuOccupancyMaxPotentialClusterSize(&mut largest, function, config))
            })?;
        }
        let largest_cluster = Some((largest as u32).clamp(1, MAX_CLUSTER));
        Ok(Options { sm_budget: self.gpu.sms_within(options.sm_budget).min(sms), largest_cluster, ..*options })
    }
}

//! What the driver tells about a card without making a context on it.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{self, *};

use super::driver::{Driver, call};
use crate::types::{Error, ErrorKind, Gpu, Path, Result, invalid};

/// In case a GPU reports no clock for its memory.
const LEAST_BANDWIDTH: f64 = 1e5;

pub(super) fn find(ordinal: u32) -> Result<(&'static Driver, CUdevice)> {
    let driver = Driver::start()?;
    match driver.device_count()? {
        0 => return Err(Error::new(ErrorKind::NoDevice, "no usable GPU: the driver reports none")),
        count if ordinal >= count => return Err(invalid!("device is {ordinal}, but there are only {count} GPUs")),
        _ => {}
    }
    let mut handle = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDeviceGet(&mut handle, ordinal as c_int))? };
    Ok((driver, handle))
}

/// On the path, or else on its best.
pub(crate) fn of_card(ordinal: u32, path: Option<Path>) -> Result<Gpu> {
    let (driver, handle) = find(ordinal)?;
    describe(driver, handle)?.on_path(path)
}

pub(super) fn describe(driver: &Driver, handle: CUdevice) -> Result<Gpu> {
    let attribute = |attribute: CUdevice_attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, handle)) }.map(|()| value as u32)
    };
    let mut name = [0u8; 128];
    // SAFETY: the driver is told of one byte less than there is, so the last stays zero.
    unsafe { call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, handle))? };
    let sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let kilohertz = f64::from(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
    let bus_bytes = f64::from(attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let capability = (
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    );
    // A DGX Spark states its rate of transfers as the clock.
    let transfers_per_clock = if capability == (12, 1) { 1.0 } else { 2.0 };
    let bandwidth = (transfers_per_clock * kilohertz * bus_bytes / 1e3).max(LEAST_BANDWIDTH);
    Ok(Gpu::new(name, capability, sms, attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?, bandwidth))
}

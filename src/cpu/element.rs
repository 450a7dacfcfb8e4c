//! Reads and writes single elements. Each function needs its place to lie in live host memory.

use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use half::{bf16, f16};

use crate::steps::view::View;
use crate::types::DType;

fn widen_e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (code >> 3 & 15, u32::from(code & 7));
    let in_least_steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    if code & 127 == 127 { f32::NAN } else { in_least_steps as f32 / if code < 128 { 512.0 } else { -512.0 } }
}

/// Code 0 is 2^-127, which FP32 holds as a subnormal.
#[inline(always)]
pub(super) fn widen_ue8m0(code: u8) -> f32 {
    if code == 255 { f32::NAN } else { f32::from_bits((u32::from(code) << 23).max(1 << 22)) }
}

#[inline(always)]
pub(super) fn convert<From: Copy, To>(from: &[From], to: &mut [To], each: impl Fn(From) -> To) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = each(from);
    }
}

unsafe fn read<T>(address: usize) -> T {
    // SAFETY: the caller's duty; validation checked the alignment.
    unsafe { ptr::with_exposed_provenance::<T>(address).read() }
}

pub(super) unsafe fn load(view: &View, batch: usize, row: usize, column: usize) -> f32 {
    // SAFETY: the caller's duty.
    unsafe {
        let address = |column| view.address_of(batch, row, column);
        match view.dtype {
            DType::F32 => read(address(column)),
            DType::BF16 => read::<bf16>(address(column)).to_f32(),
            DType::F16 => read::<f16>(address(column)).to_f32(),
            DType::E4M3 => widen_e4m3(read(address(column))),
            DType::UE8M0 => widen_ue8m0(read(address(column))),
            DType::Bool => f32::from(read::<u8>(address(column)) != 0),
            DType::I8 => read::<i8>(address(column)).into(),
            DType::I32 => read::<i32>(address(column)) as f32,
            DType::I64 => read::<i64>(address(column)) as f32,
            // Here `column` counts values, not the words that hold them.
            DType::UE8M0X4 => widen_ue8m0(read::<u32>(address(column / 4)).to_le_bytes()[column % 4]),
            blocks => unreachable!("{blocks} is read by rows"),
        }
    }
}

/// `view` is an output, so it has one of the three floating-point types.
pub(super) unsafe fn store(view: &View, batch: usize, row: usize, column: usize, value: f32) {
    let to = ptr::with_exposed_provenance_mut::<u8>(view.address_of(batch, row, column));
    // SAFETY: the caller's duty; validation checked the alignment.
    unsafe {
        match view.dtype {
            DType::BF16 => to.cast::<bf16>().write(bf16::from_f32(value)),
            DType::F16 => to.cast::<f16>().write(f16::from_f32(value)),
            _ => to.cast::<f32>().write(value),
        }
    }
}

/// Of either integer type. One that does not fit must stay out of range, and not wrap round into it.
pub(super) unsafe fn load_integer_at(view: &View, batch: usize, row: usize, column: usize) -> i32 {
    let address = view.address_of(batch, row, column);
    // SAFETY: the caller's duty.
    unsafe {
        match view.dtype {
            DType::I64 => read::<i64>(address).clamp(i32::MIN.into(), i32::MAX.into()) as i32,
            _ => read(address),
        }
    }
}

/// One below 0 is past the end of anything.
pub(super) unsafe fn load_index(view: &View, row: usize, column: usize) -> usize {
    // SAFETY: the caller's duty.
    unsafe { load_integer_at(view, 0, row, column) as usize }
}

pub(super) unsafe fn store_integer_at(view: &View, row: usize, column: usize, value: i32) {
    let to = ptr::with_exposed_provenance_mut::<i32>(view.address_of(0, row, column));
    // SAFETY: the caller's duty; validation checked the alignment.
    unsafe { if view.dtype == DType::I64 { to.cast::<i64>().write(value.into()) } else { to.write(value) } }
}

/// Whoever sees the sum also sees this thread's earlier writes.
pub(super) unsafe fn add_and_release(counters: &View, index: usize, amount: i32) {
    // SAFETY: the caller's duty; validation checked the alignment.
    unsafe { AtomicI32::from_ptr(ptr::with_exposed_provenance_mut(counters.address_of(0, 0, index))) }
        .fetch_add(amount, Ordering::Release);
}

pub(super) unsafe fn store_byte(address: usize, byte: u8) {
    // SAFETY: the caller's duty.
    unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write(byte) }
}

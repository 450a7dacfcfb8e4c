//! Reads and writes single elements. Each function needs its place to lie in live host memory.

use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use half::{bf16, f16};

use crate::spec::formats::Block;
use crate::steps::operand::ScaledView;
use crate::steps::view::View;
use crate::types::DType;

static E4M3: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut code = 0;
    while code < 128 {
        let (exponent, mantissa) = (code >> 3, code & 7);
        let in_smallest_steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        values[code] = if code == 127 { f32::NAN } else { in_smallest_steps as f32 / 512.0 };
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

static E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

pub(super) fn widen_e2m1(code: u8) -> f32 {
    E2M1[usize::from(code)]
}

/// Code 0 is 2^-127, which FP32 holds as a subnormal.
fn widen_ue8m0(code: u8) -> f32 {
    match code {
        0 => f32::from_bits(1 << 22),
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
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
            DType::E4M3 => E4M3[usize::from(read::<u8>(address(column)))],
            DType::UE8M0 => widen_ue8m0(read(address(column))),
            DType::Bool => f32::from(read::<u8>(address(column)) != 0),
            DType::I32 => read::<i32>(address(column)) as f32,
            DType::I64 => read::<i64>(address(column)) as f32,
            // For the rest, `column` counts values, not the words or bytes that hold them.
            DType::GgufQ8_0 | DType::GgufQ4_0 | DType::GgufMxfp4 => decode_block(view, batch, row, column).0,
            DType::E2M1 => widen_e2m1(read::<u8>(address(column / 2)) >> (column % 2 * 4) & 15),
            DType::UE8M0X4 => widen_ue8m0(read::<u32>(address(column / 4)).to_le_bytes()[column % 4]),
        }
    }
}

/// The code of a value, and the scale that its block holds. kernels/formats/gguf.cuh has the same decoders.
unsafe fn decode_block(view: &View, batch: usize, row: usize, column: usize) -> (f32, f32) {
    let Block { values, bytes } = view.dtype.row().block.expect("the type has blocks");
    let (block, index) =
        (view.address_of(batch, row, column / values as usize * bytes as usize), column % values as usize);
    // SAFETY: the caller's duty.
    unsafe {
        let nibble = |codes: usize| read::<u8>(codes + index % 16) >> (index / 16 * 4) & 15;
        match view.dtype {
            DType::GgufQ8_0 => (read::<i8>(block + 2 + index).into(), read::<f16>(block).to_f32()),
            DType::GgufQ4_0 => (f32::from(nibble(block + 2)) - 8.0, read::<f16>(block).to_f32()),
            DType::GgufMxfp4 => (widen_e2m1(nibble(block + 1)), widen_ue8m0(read(block))),
            other => unreachable!("{other} has no decoder"),
        }
    }
}

pub(super) unsafe fn load_scale(operand: &ScaledView, batch: usize, data_row: usize, k_block: usize) -> f32 {
    // SAFETY: the caller's duty.
    unsafe {
        match (&operand.scales, operand.data.dtype.row().block) {
            (Some(scales), _) => load(scales, batch, data_row / operand.block_rows as usize, k_block),
            (None, Some(block)) => decode_block(&operand.data, batch, data_row, k_block * block.values as usize).1,
            (None, None) => 1.0,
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

/// Leaves the bits in `kept` as they are.
pub(super) unsafe fn store_byte(address: usize, kept: u8, bits: u8) {
    // SAFETY: the caller's duty.
    unsafe {
        let old = if kept == 0 { 0 } else { read::<u8>(address) & kept };
        ptr::with_exposed_provenance_mut::<u8>(address).write(old | bits);
    }
}

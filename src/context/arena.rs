//! The tensors of a made-up problem, side by side in one run of bytes.

use half::{bf16, f16};

use crate::cpu::random_bits;
use crate::ops::Operation;
use crate::types::{DType, Operand, Tensor};

pub(crate) const ALIGNMENT: usize = 256;
/// The E4M3 codes of 0 to 4, and of -1 to -3.
const SMALL_INTEGERS: [u8; 8] = [0x00, 0x38, 0x40, 0x44, 0x48, 0xB8, 0xC0, 0xC4];

/// It lays its tensors out in the arena that it gets.
pub(crate) type Problem<'a> = &'a dyn Fn(&mut Arena) -> Box<dyn Operation>;

/// The bytes are the same wherever they are to lie.
pub(crate) struct Arena {
    base: usize,
    pub length: usize,
    /// Absent where only the addresses are wanted.
    bytes: Option<Vec<u8>>,
    /// Each with its offset, and its bytes.
    pub outputs: Vec<(DType, usize, usize)>,
}

impl Arena {
    /// It makes no bytes.
    pub fn at(base: usize) -> Self {
        Self { base, length: 0, bytes: None, outputs: Vec::new() }
    }

    pub fn bytes_of(problem: Problem) -> Vec<u8> {
        let mut arena = Self { bytes: Some(Vec::new()), ..Self::at(ALIGNMENT) };
        problem(&mut arena);
        arena.bytes.unwrap_or_default()
    }

    /// Floats are from -1 to 1, scales from 1/4 to 2, and codes small, so that a product's sums are exact.
    pub fn random<const RANK: usize>(&mut self, dtype: DType, shape: [i64; RANK]) -> Tensor {
        self.filled(dtype, shape, |index, bits| match (dtype, bits as i32 as f32 / i32::MAX as f32) {
            (DType::F32, value) => value.to_bits(),
            (DType::BF16, value) => bf16::from_f32(value).to_bits().into(),
            (DType::F16, value) => f16::from_f32(value).to_bits().into(),
            (DType::E4M3, _) => SMALL_INTEGERS[bits as usize >> 29].into(),
            (DType::UE8M0 | DType::UE8M0X4, _) => 0x7D7D_7D7D + (bits >> 4 & 0x0303_0303),
            (DType::GgufMxfp4, _) if index.is_multiple_of(17) => 125 + (bits >> 30),
            (DType::E2M1 | DType::GgufMxfp4, _) => bits >> 24,
            // Any two of these bytes are a small FP16 number, wherever a GGUF block has its scales.
            _ if dtype.row().block.is_some() => bits >> 24 & 0xA7,
            _ => bits.rotate_left(8),
        })
    }

    /// Codes of this shape in values, with scales for blocks of those sides.
    pub fn operand<const RANK: usize>(
        &mut self,
        dtype: DType,
        mut shape: [i64; RANK],
        scales: DType,
        block: [u32; 2],
    ) -> Operand {
        let (mut blocks, in_element) = (shape, if scales == DType::UE8M0X4 { 4 } else { 1 });
        let parts = |extent: i64, size: u32| (extent as u64).div_ceil(size.into()) as i64;
        blocks[RANK - 2] = parts(shape[RANK - 2], block[0]);
        blocks[RANK - 1] = parts(shape[RANK - 1], block[1] * in_element);
        shape[RANK - 1] = parts(shape[RANK - 1], dtype.codes_in_word().unwrap_or(1));
        let scales = match scales {
            DType::F32 => self.filled(scales, blocks, |_, bits| (125 + (bits >> 30)) << 23),
            DType::E4M3 => self.filled(scales, blocks, |_, bits| (5 + (bits >> 30)) << 3),
            _ => self.random(scales, blocks),
        };
        Operand { block_rows: block[0], block_k: block[1], ..Operand::new(self.random(dtype, shape), scales) }
    }

    /// They repeat to fill the shape.
    pub fn indices<const RANK: usize>(&mut self, values: &[i32], shape: [i64; RANK]) -> Tensor {
        self.filled(DType::I32, shape, |index, _| values[index % values.len()] as u32)
    }

    pub fn output<const RANK: usize>(&mut self, dtype: DType, shape: [i64; RANK]) -> Tensor {
        self.outputs.push((dtype, self.length, bytes_in(dtype, &shape)));
        self.filled(dtype, shape, |_, _| 0)
    }

    /// `element` gets an index and random bits. For a type in blocks it gives a byte.
    pub fn filled<const RANK: usize>(
        &mut self,
        dtype: DType,
        shape: [i64; RANK],
        element: impl Fn(usize, u32) -> u32,
    ) -> Tensor {
        let (start, count) = (self.length, bytes_in(dtype, &shape));
        let size = if dtype.row().block.is_some() { 1 } else { dtype.bytes() as usize };
        self.length = (start + count).next_multiple_of(ALIGNMENT);
        if let Some(bytes) = &mut self.bytes {
            for index in 0..count / size {
                bytes.extend(&element(index, random_bits(start as u32, index)).to_le_bytes()[..size]);
            }
            bytes.resize(self.length, 0);
        }
        Tensor { address: self.base + start, ..Tensor::packed(std::ptr::null::<u8>(), dtype, shape) }
    }
}

/// Or, where that is past any memory, a number that is too.
fn bytes_in(dtype: DType, shape: &[i64]) -> usize {
    let values = shape.iter().fold(1usize, |count, &extent| count.saturating_mul(extent as usize)).min(1 << 56);
    let (in_block, bytes) = dtype.row().block.map_or((1, dtype.bits() / 8), |block| (block.values, block.bytes));
    values.div_ceil(in_block as usize) * bytes as usize
}

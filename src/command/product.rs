//! A packed product with BF16 output, random inputs for it, and its value in FP64.

use std::fmt;

use crate::ops::arguments::Gemm;
use crate::types::{DType, Operand, Options, Tensor};

const BLOCK: usize = 128;

#[derive(Clone, Copy, clap::Args)]
pub struct Size {
    /// Tokens: the rows of A and D.
    pub m: u32,
    /// Output features: the rows of B.
    pub n: u32,
    /// Input features.
    pub k: u32,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "M = {}, N = {}, K = {}", self.m, self.n, self.k)
    }
}

impl Size {
    /// Of A, its scales, B, its scales, and D.
    fn tensors(self) -> [(DType, [usize; 2]); 5] {
        let [m, n, k] = [self.m, self.n, self.k].map(|extent| extent as usize);
        let (n_blocks, k_blocks) = (n.div_ceil(BLOCK), k.div_ceil(BLOCK));
        [
            (DType::E4M3, [m, k]),
            (DType::F32, [m, k_blocks]),
            (DType::E4M3, [n, k]),
            (DType::F32, [n_blocks, k_blocks]),
            (DType::BF16, [m, n]),
        ]
    }

    pub fn bytes(self) -> [usize; 5] {
        self.tensors().map(|(dtype, [rows, columns])| rows * columns * (dtype.bits() as usize / 8))
    }

    pub fn gemm(self, addresses: [usize; 5], options: Options) -> Gemm {
        let [a, a_scales, b, b_scales, d] = std::array::from_fn(|index| {
            let (dtype, shape) = self.tensors()[index];
            Tensor::packed(addresses[index] as *const u8, dtype, shape.map(|extent| extent as i64))
        });
        Gemm { options, ..Gemm::new(Operand::new(a, a_scales), Operand::new(b, b_scales), d) }
    }
}

/// The bytes of A, its scales, B and its scales.
pub struct Inputs {
    size: Size,
    pub tensors: [Vec<u8>; 4],
}

impl Inputs {
    pub fn random(size: Size) -> Self {
        let mut random = Random::default();
        let tensors = std::array::from_fn(|index| match (size.tensors()[index].0, size.bytes()[index]) {
            // Magnitudes from 16 to 240, where most of a quantised tensor lies.
            (DType::E4M3, bytes) => (0..bytes).map(|_| (random.below(256) as u8 & 0x9F) + 0x58).collect(),
            (_, bytes) => {
                (0..bytes / 4).flat_map(|_| ((1000 + random.below(1000)) as f32 * 1e-5).to_le_bytes()).collect()
            }
        });
        Self { size, tensors }
    }

    /// One output, and the sum of its terms' magnitudes.
    pub fn reference(&self, row: usize, column: usize) -> (f64, f64) {
        let (k, [a, a_scales, b, b_scales]) = (self.size.k as usize, &self.tensors);
        let value = |data: &[u8], scales: &[u8], row: usize, scale_row: usize, at: usize| {
            let (code, scale) = (data[row * k + at], scales.as_chunks().0[scale_row * k.div_ceil(BLOCK) + at / BLOCK]);
            let magnitude = f64::from(8 + (code & 7)) * 2f64.powi(i32::from(code >> 3 & 15) - 10);
            f64::from(f32::from_le_bytes(scale)) * if code < 128 { magnitude } else { -magnitude }
        };
        let terms = (0..k).map(|at| value(a, a_scales, row, row, at) * value(b, b_scales, column, column / BLOCK, at));
        terms.fold((0.0, 0.0), |(sum, magnitudes), term| (sum + term, magnitudes + term.abs()))
    }
}

#[derive(Default)]
pub struct Random(u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((u128::from(self.0) * limit as u128) >> 64) as usize
    }
}

//! The dense products.

use super::declare::operation;
use super::product::Tensors;
use super::staging::needs_workspace;
use super::steps::{Operation, Steps};
use super::tokens::{Quantizer, can_fuse};
use crate::abi::Reserved;
use crate::spec::formats::Format;
use crate::steps::Work;
use crate::steps::operand::{self, ScaledView};
use crate::steps::product::{Fused, KLayout, Product};
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{HeadSplit, Indices, Operand, Result, Tensor, invalid, unsupported};

operation! {
    /// D = alpha * A * B^T + bias + C. All of D is written but its head gaps, and nothing else. With K = 0 the product is
    /// zero. For FG_E4M3, each block of products with one scale is summed by the tensor cores, which may keep only
    /// about 13 bits; those sums are scaled and added in FP32. 16-bit products are summed in FP32 throughout. The
    /// result is rounded once more to D's type. The same call gives the same bits every time.
    ///
    /// A transpose is a swap of strides. The fastest kernels need scales on A for single rows, one of each operand's
    /// two axes contiguous, and its address and other strides multiples of 16 bytes. Anything else takes a slower
    /// kernel, which fg_gemm_query reports.
    ///
    /// Each tensor may have a batch axis in front. An input without one, or with one of extent 1, serves every batch
    /// of `d`. Workspace is needed only for FG_E4M3 that is not contiguous along K, for FG_E4M3 in A that a GPU has to
    /// widen to FG_BF16, as it does for blocks such as 64x64, for FG_E2M1 in A, for FG_E4M3 output, and for `sum_batches`.
    Gemm, first_size = 696 {
        /// `[M, K]`: FG_E4M3 with scales, FG_BF16 or FG_F16. FG_E2M1, by default in 1x32 blocks, counts as the same values in
        /// FG_E4M3.
        pub a: Operand,
        /// `[N, K]`, of the same type. With FG_E4M3 in A it may be FG_E2M1, and with FG_BF16 any weights with scales or a
        /// GGUF type. A GPU may then round each weight to FG_BF16.
        pub b: Operand,
        /// The output: `[M, N]`, FG_BF16, FG_F16 or FG_F32, or FG_E4M3 with `d_scales`. It may share no memory with an
        /// input, except as `c`.
        pub d: Tensor => Output,
        /// Optional: `[M, N]`, FG_BF16, FG_F16 or FG_F32. It may be exactly `d`.
        pub c: Option<Tensor> = None => MayBeOutput,
        /// Optional: `[N]`, of any type that `c` can have.
        pub bias: Option<Tensor> = None,
        /// Optional: each head of `d` and `c` has `left` columns of the product, then a `gap` that is not written,
        /// and then `right` more. All three are multiples of 8, and multiples of 64 are fastest.
        pub heads: Option<HeadSplit> = None,
        /// If set, `d` has no batch axis and gets the sum over those of `a` and `b`, which are 16-bit.
        pub sum_batches: bool = false,
        /// Multiplies the product, before the bias and C are added. In C, 0 counts as 1 unless `has_alpha` is set. With
        /// an alpha of 0, the product is zero whatever A and B hold.
        pub alpha: f32 = 1.0,
        /// If set, an alpha of 0 is 0.
        pub(crate) has_alpha: bool = true,
        /// Optional, an output: `[M, ceil(N / 32)]` of FG_F32 or FG_UE8M0, or a quarter as wide in FG_UE8M0X4. The sums are
        /// then rounded to FG_BF16, clamped, and quantised as by fg_quantize, with a power of two for each 32 of a row.
        pub d_scales: Option<Tensor> = None => Output,
        /// Optional, with `d_scales`, an output: `[1]` of FG_I32. It gets the number of sums past the clamp, modulo 2^32.
        pub clamped_count: Option<Indices> = None => Output,
        /// With `d_scales`: the largest magnitude that is quantised, or 0 for any.
        pub clamp: f32 = 0.0,
        /// With `d_scales`, as for fg_quantize.
        pub least_magnitude: f32 = 0.0,
        /// If set, `d_scales` is `[ceil(M / 128), 128 W]` of FG_UE8M0X4 for rows of W words, as cuBLASLt reads it. Word w of
        /// row r lies in row r / 128, at 128 w + 4 (r % 32) + r % 128 / 32. The words of rows past M are not written.
        pub tiled_scales: bool = false,
        /// If set, FP32 sums are rounded to FG_BF16 or FG_E4M3 at random, so that the mean is exact. There is no seed: the
        /// random bits are a hash of the sum and its column. Stores are slower.
        pub stochastic_rounding: bool = false,
    }
}

operation! {
    /// D = alpha * quantise(A) * B^T + bias + C. If both split K alike, the bits are those of fg_quantize to FG_E4M3 and
    /// then fg_gemm. On a GPU it needs workspace, unless A is used as it is or one kernel can do it all. In that
    /// case the query may still ask for some, where two kernels are quicker.
    Linear, first_size = 592 {
        /// `[M, K]`, after an optional batch axis: FG_BF16, FG_F16 or FG_F32. With 16-bit weights it has their type,
        /// or is FG_F32 and is rounded to it. With GGUF, integer or NVFP4 weights it is rounded to FG_BF16.
        pub a: Tensor,
        /// As for fg_gemm. On a GPU, FG_E4M3 must be contiguous along K.
        pub b: Operand,
        /// As for fg_gemm.
        pub d: Tensor => Output,
        /// As for fg_gemm.
        pub c: Option<Tensor> = None => MayBeOutput,
        /// As for fg_gemm.
        pub bias: Option<Tensor> = None,
        /// The values of a row of A that share a scale: as many as in B, FG_WHOLE, 128 or 32 for FG_E2M1, or any multiple
        /// of 32 if B's blocks have all of K. 0 is as many as in B, or 128 for FG_E2M1 and for FG_E4M3 by channel or
        /// tensor. With other blocks than those and 128x128, 1x128, 32x32 or 1x32, it leaves A unquantised.
        pub block_k: u32 = 0,
        /// If set, those scales are rounded up to powers of two.
        pub power_of_two_scales: bool = false,
        /// As for fg_gemm.
        pub alpha: f32 = 1.0,
        /// As for fg_gemm.
        pub(crate) has_alpha: bool = true,
        /// Optional, `[T, top_k]` of FG_I32 or FG_I64: the matrix of B, `[E, N, K]`, that each choice meets. A is then
        /// `[T, K]`, or `[T, top_k, K]` with a row for each choice. D is `[T, top_k, N]`, and gets zeros for an id that is
        /// no expert. A bias is `[E, N]`, and there is no C. On a GPU it needs workspace.
        pub ids: Option<Indices> = None,
        /// If set, A is rounded to FG_BF16 where it would be quantised.
        pub weight_only: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

impl Linear<'_> {
    pub(super) fn quantizer(&self) -> Quantizer {
        Quantizer {
            block_k: self.block_k,
            power_of_two_scales: self.power_of_two_scales,
            weight_only: self.weight_only,
        }
    }
}

impl Operation for Gemm<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        if let Some(scales) = &self.d_scales {
            return self.lower_to_fp8(scales, steps);
        }
        self.check_no_fp8_settings()?;
        let a = steps.widened_fp4(self.a, &self.b)?;
        steps.product(Self { a, ..*self }.product()?)
    }
}

impl Gemm<'_> {
    pub(super) fn product(&self) -> Result<Product> {
        let Self { a, b, d, c, bias, heads, .. } = *self;
        let product = Tensors { a, b, d, c, bias, heads }.product(&self.options, false)?;
        let epilogue = product.epilogue.with_settings(self.alpha, self.has_alpha, self.stochastic_rounding)?;
        let product = Product { epilogue, ..product };
        if self.sum_batches {
            return self.summed(product);
        }
        [product.a.data, product.b.data]
            .iter()
            .try_for_each(|view| view.check_batches(product.epilogue.d.extents[0]))?;
        Ok(product)
    }

    fn summed(&self, product: Product) -> Result<Product> {
        let (a, b, d) = (self.a.data.shape(), self.b.data.shape(), self.d.shape());
        if (a.len(), b.len(), d.len()) != (3, 3, 2) || a[0] != b[0] {
            return Err(invalid!(
                "a.data has shape {a:?}, b.data {b:?} and d {d:?}, but sum_batches needs [S, M, K], [S, N, K] and [M, N]"
            ));
        }
        if product.format != Format::SixteenBit {
            return Err(unsupported!("b.data has type {}, but sum_batches takes BF16 or F16", product.b.data.dtype));
        }
        let ([batches, m, n, k], block) = (product.extents, product.format.block_elements());
        let blocks = a[0] * i64::from(k.div_ceil(block));
        if blocks > 1 << 24 {
            return Err(unsupported!(
                "a.data has shape {a:?}, but sum_batches takes up to 2^30 elements along S and K"
            ));
        }
        let blocks = blocks as u32;
        Ok(Product { extents: [batches, m, n, blocks * block], k: KLayout::Summed { k, blocks }, ..product })
    }
}

impl Operation for Linear<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        if let Some(ids) = self.ids {
            return self.lower_by_ids(ids, steps);
        }
        let Self { b, d, c, bias, alpha, has_alpha, power_of_two_scales, options, .. } = *self;
        let (values, weights) = (View::matrices("a", &self.a, FLOAT_TYPES)?, ScaledView::new(&operand::B, &b, false)?);
        let mut scratch = steps.scratch;
        let (a, cast) = self.quantizer().tokens("a", self.a, &weights, &mut scratch)?;
        let product = Gemm { c, bias, alpha, has_alpha, options, ..Gemm::new(a, b, d) }.product()?;
        if product.is_empty() {
            return Ok(());
        }
        if needs_workspace(&product, steps) {
            return Err(unsupported!(
                "b.data is not contiguous along K, as a linear layer's E4M3 weights must be on a GPU"
            ));
        }
        let Some(cast) = cast.filter(|_| !values.is_empty()) else { return steps.in_waves(product) };
        let a = ScaledView { data: values, scales: None, ..product.a };
        let fused = Product { a, fused: Fused::Quantizer { power_of_two_scales }, ..product };
        let is_quicker_apart =
            steps.options.kernel.is_none() && steps.has_room_for(&scratch) && quantizes_too_often(&fused);
        if !is_quicker_apart && can_fuse(&cast, fused.format) && steps.microseconds(&fused).is_some() {
            return steps.push(Work::Product(fused));
        }
        steps.scratch = scratch;
        steps.overlap_launches();
        steps.push(Work::Cast(cast))?;
        steps.in_waves(product)
    }
}

/// Every block of a fused kernel quantises all the tokens again. That costs more than a launch where they are more than a
/// few, or where the weights have so many rows that blocks do not split a long K.
fn quantizes_too_often(Product { format, extents: [_, m, n, k], .. }: &Product) -> bool {
    if format.decoder().is_some() { *m > 2 } else { *m > 8 || (*n >= 6144 && *k >= 4096) }
}

//! The products with groups: of rows, which meet different matrices of B, or along K.

use super::checks::{self, biases, check_group_count, integers};
use super::declare::operation;
use super::k_groups;
use super::product::Tensors;
use super::steps::{Operation, Steps};
use crate::abi::Reserved;
use crate::spec::params::groups::{GroupKind, Padding};
use crate::steps::epilogue::{Epilogue, SIGNAL_ROWS};
use crate::steps::groups::Groups;
use crate::steps::product::{KLayout, Product};
use crate::steps::shape::Grouping;
use crate::steps::view::View;
use crate::types::{DType, GroupLayout, Indices, Operand, Result, Tensor, invalid};

operation! {
    /// Multiplies each live row of A by its group's matrix of B, with the types and rounding of fg_gemm. Dead rows
    /// of A and of its scales may hold any bits, and those of D are not written. The layout is read when the kernel
    /// runs, so it may change between replays of a graph; no content of it can cause a fault.
    GroupedGemm, first_size = 712 {
        /// `[M, K]`.
        pub a: Operand,
        /// `[G, N, K]`, with G at most 16384.
        pub b: Operand,
        /// The output: `[M, N]`.
        pub d: Tensor => Output,
        /// FG_I32 or FG_I64, on the context's device. Ends and offsets are clamped to `[0, M]`.
        pub layout: Indices,
        /// An FG_LAYOUT_ constant.
        pub layout_kind: GroupLayout,
        /// Of the groups' first rows; 0 is the default, 128. Offsets and sizes have none. With ids, UINT32_MAX makes
        /// `zero_padding` reach every dead row.
        pub alignment: u32 = 0,
        /// If set, dead rows that share an aligned block with a live row are zeroed.
        pub zero_padding: bool = false,
        /// The rows of a typical group, or 0. It only guides the choice of kernel.
        pub expected_rows: u32 = 0,
        /// Optional: `[G, N]`, added to each live row of its group.
        pub bias: Option<Tensor> = None,
        /// As for fg_gemm.
        pub alpha: f32 = 1.0,
        /// As for fg_gemm.
        pub(crate) has_alpha: bool = true,
        /// As for fg_gemm.
        pub stochastic_rounding: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

operation! {
    /// Multiplies the first counts[g] rows of A[g] by B[g]. Later rows are dead, as for fg_grouped_gemm.
    MaskedGemm, first_size = 624 {
        /// `[G, capacity, K]`.
        pub a: Operand,
        /// `[G, N, K]`, with G at most 16384.
        pub b: Operand,
        /// The output: `[G, capacity, N]`.
        pub d: Tensor => Output,
        /// `[G]`, FG_I32 or FG_I64, on the context's device. They are clamped to `[0, capacity]`.
        pub counts: Indices,
        /// A typical count, or 0. It only guides the choice of kernel.
        pub expected_rows: u32 = 0,
        pub(crate) reserved: Reserved = Reserved,
        /// Optional: G * ceil(capacity / 64) or more FG_I32 side by side, for a kernel that consumes D while this
        /// one runs. Entry g * ceil(capacity / 64) + i grows by N in all, with release order, as the live rows from
        /// 64 i to 64 i + 63 of group g reach memory. If none of them is live it stays as it is. The caller zeroes
        /// it beforehand.
        pub signal: Option<Indices> = None => Output,
        /// As for fg_gemm.
        pub alpha: f32 = 1.0,
        /// As for fg_gemm.
        pub(crate) has_alpha: bool = true,
        /// As for fg_gemm.
        pub stochastic_rounding: bool = false,
        pub(crate) also_reserved: Reserved = Reserved,
    }
}

operation! {
    /// D[g] = alpha * A_g * B_g^T + C[g], where A_g and B_g are group g's columns: the gradients of experts' weights. Groups
    /// may have any size, 0 included, and columns outside them may hold any bits. The fastest 16-bit kernels need A
    /// and B contiguous across their rows, as when they are stored `[K, M]` and `[K, N]`.
    ///
    /// Operands with scales need workspace.
    KGroupedGemm, first_size = 704 {
        /// `[M, K]`, where K covers all the groups. FG_E4M3 has 1x128 scales, in one of two layouts:
        /// - By groups, as fg_quantize writes them when it gets the layout: each group takes ceil(size / 128)
        ///   columns, one group after the other. FG_PACKING_SCALES_BY_GROUPS and FG_PACKING_BY_GROUPS say so, and so
        ///   does any count of columns but ceil(K / 128).
        /// - On the grid, as in any other product. FG_PACKING_SCALES_ON_GRID on both operands says so, and so do
        ///   ceil(K / 128) columns that would not be enough by groups.
        ///
        /// Where nothing says which, the two must agree, as they do when 128 divides the sizes. A group for which
        /// they do not, or whose scales run out, makes a CPU context refuse the call. A GPU, which alone sees the
        /// layout, gives that group NaN.
        ///
        /// FG_E4M3 and FG_E2M1 may instead have 1x32 scales on the grid, on both sides. They are then widened to FG_BF16,
        /// which is exact for powers of two.
        pub a: Operand,
        /// `[N, K]`, likewise.
        pub b: Operand,
        /// The output: `[G, M, N]`, with G at most 16384.
        pub d: Tensor => Output,
        /// Optional, as for fg_gemm.
        pub c: Option<Tensor> = None => MayBeOutput,
        /// FG_I32 or FG_I64, on the context's device. It counts columns, and is clamped to `[0, K]`.
        pub layout: Indices,
        /// FG_LAYOUT_SIZES, FG_LAYOUT_ENDS or FG_LAYOUT_OFFSETS.
        pub layout_kind: GroupLayout,
        /// Of the groups' first columns, for FG_LAYOUT_ENDS; 0 is the default, 128.
        pub alignment: u32 = 0,
        /// As for fg_gemm.
        pub alpha: f32 = 1.0,
        /// As for fg_gemm.
        pub(crate) has_alpha: bool = true,
        /// As for fg_gemm.
        pub stochastic_rounding: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

impl Operation for GroupedGemm<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let a = steps.widened_fp4(self.a, &self.b)?;
        steps.product(Self { a, ..*self }.product()?)
    }
}

impl GroupedGemm<'_> {
    pub(super) fn product(&self) -> Result<Product> {
        let product = Tensors::new(self.a, self.b, self.d).with_ranks([2, 3, 2])?.product(&self.options, false)?;
        let (count, m) = (check_group_count("b.data", product.b.data.extents[0])?, product.extents[1]);
        let epilogue = Epilogue {
            bias: biases("bias", self.bias, &product.b)?,
            ..product.epilogue.with_settings(self.alpha, self.has_alpha, self.stochastic_rounding)?
        };
        let is_one_block = self.layout_kind == GroupLayout::Ids && self.alignment == u32::MAX;
        let groups =
            checks::groups(&self.layout, self.layout_kind, if is_one_block { 0 } else { self.alignment }, count, m)?;
        let zeroed = if is_one_block { Padding::AllZeroed } else { Padding::Zeroed };
        let groups = Groups { padding: if self.zero_padding { zeroed } else { Padding::Kept }, ..groups };
        let share = m.div_ceil(count.max(1));
        let guess = share.saturating_sub(groups.alignment / 2).max(share / 2);
        let grouping =
            Grouping { groups: count.min(m), expected_rows: expected(self.expected_rows, guess, m), kind: groups.kind };
        Ok(Product { epilogue, rows: Some((groups, grouping)), ..product })
    }
}

impl Operation for MaskedGemm<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let a = steps.widened_fp4(self.a, &self.b)?;
        let product = Tensors::new(a, self.b, self.d).with_ranks([3, 3, 3])?.product(&self.options, false)?;
        let (count, m) = (check_group_count("b.data", product.b.data.extents[0])?, product.extents[1]);
        if let Some(view) =
            [product.a.data, product.epilogue.d].into_iter().find(|view| view.extents[0] != count.into())
        {
            return Err(invalid!("{} has {} groups, but b.data has {count}", view.name, view.extents[0]));
        }
        let counters = i64::from(count) * i64::from(m.div_ceil(SIGNAL_ROWS));
        let signal = self.signal.as_ref().map(|signal| signal_view(signal, counters)).transpose()?;
        let groups =
            Groups::new(GroupKind::Counts, integers("counts", &self.counts, count, "a count for each group")?, count);
        let grouping =
            Grouping { groups: count, expected_rows: expected(self.expected_rows, m / 2, m), kind: groups.kind };
        steps.product(Product {
            epilogue: Epilogue {
                signal,
                ..product.epilogue.with_settings(self.alpha, self.has_alpha, self.stochastic_rounding)?
            },
            rows: Some((groups, grouping)),
            ..product
        })
    }
}

impl Operation for KGroupedGemm<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let [a, b] = super::widening::for_k_groups([self.a, self.b], steps)?;
        let b = Operand { block_rows: b.block_rows.max(u32::from(b.scales.is_some())), ..b };
        let product =
            Tensors { c: self.c, ..Tensors::new(a, b, self.d) }.with_ranks([2, 2, 3])?.product(&self.options, true)?;
        let product = Product {
            epilogue: product.epilogue.with_settings(self.alpha, self.has_alpha, self.stochastic_rounding)?,
            ..product
        };
        let [count, m, n, k] = product.extents;
        let groups =
            k_groups::groups(&self.layout, self.layout_kind, self.alignment, check_group_count("d", count.into())?)?;
        let scales = k_groups::scales(&product, [self.a.packing, self.b.packing])?;
        let (extents, layout) =
            ([count, m, n, k.div_ceil(count.max(1))], KLayout::Groups { groups, k, scales, maps: 0 });
        // With no columns, every group is empty, whatever the layout holds.
        steps.product(if k == 0 { product } else { Product { extents, k: layout, ..product } })
    }
}

fn expected(hint: u32, guess: u32, m: u32) -> u32 {
    (if hint == 0 { guess } else { hint }).min(m).max(1)
}

fn signal_view(tensor: &Tensor, counters: i64) -> Result<View> {
    let view = View::vectors("signal", tensor, &[DType::I32])?;
    if tensor.rank != 1 || view.extents[2] < counters || !view.is_packed() {
        return Err(invalid!(
            "signal has shape {:?} and strides {:?}, but must be {counters} or more counters side by side",
            tensor.shape(),
            tensor.strides()
        ));
    }
    Ok(view)
}

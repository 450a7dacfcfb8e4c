//! The types that an operation's arguments can have. tools/generate/fields.rs has each one's form in C and Python.

use super::nested::{
    FG_LAYOUT_ENDS, FG_LAYOUT_IDS, FG_LAYOUT_OFFSETS, FG_LAYOUT_SIZES, fg_operand, fg_router, fg_swiglu, fg_tensor,
};
use super::versioned::check_reserved;
use crate::types::{GroupLayout, HeadSplit, Key, Operand, Result, Router, Swiglu, Tensor, invalid, unsupported};

/// Of a field, and of the tensors of one that is an operand.
pub(crate) struct Name(pub &'static str, pub [&'static str; 4]);

/// A word of a C struct that must be 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reserved;

pub(crate) trait Field: Copy {
    /// As it lies in the C struct. Any bits are a value, and zeros are the default.
    type C: Copy;

    /// A pointer to a struct in it is null or live.
    unsafe fn from_c(c: Self::C, name: &Name) -> Result<Self>;
    /// Appends all by which it could be told from any other value.
    fn record(&self, key: &mut Key);
    fn for_each_tensor(&mut self, _name: &Name, _visit: &mut dyn FnMut(&'static str, &mut Tensor)) {}
}

macro_rules! scalar_fields {
    ($($field:ty, $c:ty: |$from:pat_param| $convert:expr, |$value:pat_param| $words:expr;)*) => {$(
        impl Field for $field {
            type C = $c;

            unsafe fn from_c($from: $c, _: &Name) -> Result<Self> {
                $convert
            }

            fn record(&self, key: &mut Key) {
                let $value = *self;
                key.extend($words.map(u64::from));
            }
        }
    )*};
}

scalar_fields! {
    u32, u32: |c| Ok(c), |count| [count];
    f32, f32: |c| Ok(c), |number| [number.to_bits()];
    bool, u32: |c| Ok(c != 0), |flag| [flag];
    Reserved, u32: |c| check_reserved("args", &[c]).map(|()| Reserved), |_| [0u32; 0];
    Swiglu, fg_swiglu: |c| c.convert(), |Swiglu { kind, interleave, limit, alpha, beta }| [kind as u32, interleave, limit.to_bits(), alpha.to_bits(), beta.to_bits()];
    GroupLayout, u32: |c| required_layout(group_layout(c)?), |kind| [kind as u32];
    Option<GroupLayout>, u32: |c| group_layout(c), |kind| [kind.map_or(0, |kind| kind as u32 + 1)];
    Option<HeadSplit>, [u32; 3]: |[left, gap, right]| Ok((left | gap | right != 0).then_some(HeadSplit { left, gap, right })),
        |heads| heads.map_or([0; 4], |HeadSplit { left, gap, right }| [1, left, gap, right]);
}

fn group_layout(kind: u32) -> Result<Option<GroupLayout>> {
    Ok(Some(match kind {
        0 => return Ok(None),
        FG_LAYOUT_IDS => GroupLayout::Ids,
        FG_LAYOUT_ENDS => GroupLayout::Ends,
        FG_LAYOUT_OFFSETS => GroupLayout::Offsets,
        FG_LAYOUT_SIZES => GroupLayout::Sizes,
        other => return Err(unsupported!("layout_kind is {other}, which this version does not know")),
    }))
}

pub(crate) fn required_layout(kind: Option<GroupLayout>) -> Result<GroupLayout> {
    kind.ok_or_else(|| {
        invalid!("layout_kind is 0, but must be FG_LAYOUT_IDS, FG_LAYOUT_ENDS, FG_LAYOUT_OFFSETS or FG_LAYOUT_SIZES")
    })
}

impl Field for Tensor {
    type C = fg_tensor;

    unsafe fn from_c(c: fg_tensor, name: &Name) -> Result<Self> {
        c.required(name.0)
    }

    fn record(&self, key: &mut Key) {
        key.extend([(self.rank as u64) << 32 | self.dtype as u64]);
        key.add_address(self.address);
        key.extend(self.shape().iter().chain(self.strides()).map(|&count| count as u64));
    }

    fn for_each_tensor(&mut self, name: &Name, visit: &mut dyn FnMut(&'static str, &mut Tensor)) {
        visit(name.0, self);
    }
}

/// The record of one that is present never starts with 0.
macro_rules! optional_fields {
    ($($field:ty: |$c:ident, $name:pat_param| $convert:expr;)*) => {$(
        impl Field for Option<$field> {
            type C = <$field as Field>::C;

            unsafe fn from_c($c: Self::C, $name: &Name) -> Result<Self> {
                $convert
            }

            fn record(&self, key: &mut Key) {
                match self {
                    Some(present) => present.record(key),
                    None => key.extend([0]),
                }
            }

            fn for_each_tensor(&mut self, name: &Name, visit: &mut dyn FnMut(&'static str, &mut Tensor)) {
                self.iter_mut().for_each(|present| present.for_each_tensor(name, visit));
            }
        }
    )*};
}

optional_fields! {
    Tensor: |c, name| c.optional(name.0);
    Operand: |c, name| match (c.data.optional(name.1[0])?, c.scales.optional(name.1[1])?) {
        (None, None) if c.extension.is_null() => Ok(None),
        // SAFETY: the caller's duty.
        _ => unsafe { Operand::from_c(c, name) }.map(Some),
    };
    Router: |c, _| c.convert();
}

impl Field for Router {
    type C = fg_router;

    unsafe fn from_c(c: fg_router, name: &Name) -> Result<Self> {
        c.convert()?.ok_or_else(|| invalid!("{} is all zeros, but needs weights or logits", name.0))
    }

    fn record(&self, key: &mut Key) {
        let Self { scoring, groups, top_groups, renormalize, scale, .. } = *self;
        key.extend([1 + scoring as u32, groups, top_groups, renormalize.into(), scale.to_bits()].map(u64::from));
        Self::tensors(&mut { *self }).iter().for_each(|(_, tensor)| tensor.record(key));
    }

    fn for_each_tensor(&mut self, _: &Name, visit: &mut dyn FnMut(&'static str, &mut Tensor)) {
        self.tensors().into_iter().for_each(|(name, tensor)| tensor.iter_mut().for_each(|tensor| visit(name, tensor)));
    }
}

impl Field for Operand {
    type C = fg_operand;

    unsafe fn from_c(c: fg_operand, name: &Name) -> Result<Self> {
        // SAFETY: the caller's duty.
        unsafe { c.convert(name.0, name.1) }
    }

    fn record(&self, key: &mut Key) {
        let Self { data, scales, block_rows, block_k, packing, zero_points, global_scales } = *self;
        data.record(key);
        [scales, zero_points, global_scales].iter().for_each(|tensor| tensor.record(key));
        key.extend([block_rows, block_k, packing as u32].map(u64::from));
    }

    fn for_each_tensor(&mut self, Name(_, names): &Name, visit: &mut dyn FnMut(&'static str, &mut Tensor)) {
        let Self { data, scales, zero_points, global_scales, .. } = self;
        let tensors = [Some(data), scales.as_mut(), zero_points.as_mut(), global_scales.as_mut()];
        names.iter().zip(tensors).for_each(|(name, tensor)| tensor.into_iter().for_each(|tensor| visit(name, tensor)));
    }
}

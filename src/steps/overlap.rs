//! Proves that an output shares no bytes with an input, or with itself. What cannot be proved is refused.

use super::view::View;
use crate::types::{Result, invalid};

/// Each axis must step over everything that the axes with smaller strides reach.
pub(crate) fn check_distinct_elements(view: &View) -> Result<()> {
    let mut axes = [0, 1, 2].map(|axis| (view.strides[axis].abs(), view.extents[axis]));
    axes.sort_unstable();
    let mut reach = view.dtype.bytes();
    for (stride, extent) in axes.into_iter().filter(|&(_, extent)| extent > 1 && !view.is_empty()) {
        if stride < reach {
            let strides = view.strides.map(|stride| stride / view.dtype.bytes());
            return Err(invalid!(
                "{} has extents {:?} and strides {strides:?} (batch, row, column), so its elements overlap each other",
                view.name,
                view.extents
            ));
        }
        reach += stride * (extent - 1);
    }
    Ok(())
}

pub(crate) fn check_apart(output: &View, input: &View) -> Result<()> {
    let (ours, theirs) = (output.span(), input.span());
    let apart = ours.end <= theirs.start || theirs.end <= ours.start;
    // Slices of one buffer, such as its left and right columns, interleave without touching.
    let mut pitches = output.strides.into_iter().chain(input.strides).map(i64::abs).filter(|&pitch| pitch > 0);
    if apart || pitches.any(|pitch| apart_modulo(output, input, pitch)) {
        return Ok(());
    }
    Err(invalid!(
        "{} overlaps {} in memory; an output may share none, except that c may be exactly d",
        output.name,
        input.name
    ))
}

fn apart_modulo(first: &View, second: &View, pitch: i64) -> bool {
    let window = |view: &View| {
        let strides = view.strides.map(|stride| if stride % pitch == 0 { 0 } else { stride });
        View { strides, ..*view }.span()
    };
    let (first, second, pitch) = (window(first), window(second), i128::from(pitch));
    let distance = (second.start - first.start).rem_euclid(pitch);
    first.end - first.start <= distance && distance + (second.end - second.start) <= pitch
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::types::{DType, Tensor};

    fn bytes_of(view: &View) -> Vec<usize> {
        let [batches, rows, columns] = view.extents.map(|extent| extent as usize);
        let starts =
            (0..batches * rows * columns).map(|i| view.address_of(i / columns / rows, i / columns % rows, i % columns));
        starts.flat_map(|start| start..start + view.dtype.bytes() as usize).collect()
    }

    fn small_view() -> impl Strategy<Value = View> {
        (
            0usize..60,
            [1i64..3, 1..4, 1..5],
            prop::array::uniform3(prop::sample::select(vec![-12i64, -1, 0, 1, 2, 5, 12, 24])),
        )
            .prop_map(|(offset, shape, strides)| {
                let tensor = Tensor::strided((4096 + 2 * offset) as *const u8, DType::BF16, shape, strides);
                View::matrices("view", &tensor, &[DType::BF16]).unwrap()
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_is_accepted_shares_no_byte(first in small_view(), second in small_view()) {
            let bytes = bytes_of(&first);
            let distinct: HashSet<_> = bytes.iter().collect();
            if check_distinct_elements(&first).is_ok() {
                prop_assert_eq!(distinct.len(), bytes.len());
            }
            if check_apart(&first, &second).is_ok() {
                prop_assert!(bytes_of(&second).iter().all(|byte| !distinct.contains(byte)));
            }
        }
    }
}

//! What the cost models share.

/// Declares a cost model's constants, with the values that tools/tune.rs has fitted.
macro_rules! constants {
    ($(#[$meta:meta])* $constants:ident { $($(#[$doc:meta])* $name:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        pub(super) struct $constants { $($(#[$doc])* pub $name: f64,)* }

        impl $constants {
            pub const FITTED: Self = Self { $($name: $value,)* };

            #[cfg(feature = "tuning")]
            pub fn named_values(&self) -> Vec<(&'static str, f64)> {
                vec![$((stringify!($name), self.$name)),*]
            }

            /// Takes as many values as it has, if there are any.
            pub fn or_next(&self, values: &mut Option<&[f64]>) -> Self {
                let Some(values) = values else { return *self };
                Self { $($name: values.split_off_first().copied().unwrap_or(self.$name),)* }
            }
        }
    };
}
pub(super) use constants;

/// A little more than the largest: limits that are close get in each other's way.
pub(super) fn slowest<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(8)).sum::<f64>().sqrt().sqrt().sqrt()
}

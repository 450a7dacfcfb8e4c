//! A method for each operation, and for each query.

use super::backend::Context;
use crate::arch::Explanation;
use crate::cuda::Stream;
use crate::ops::{arguments, with_operations};
use crate::types::Result;

macro_rules! methods {
    ($($arguments:ident: $run:ident $(, $explain:ident)?;)*) => {
        impl Context {$(
            #[doc = concat!("Runs [`", stringify!($arguments), "`](crate::", stringify!($arguments), ").")]
            /// A CUDA context queues it on `stream`; a CPU context returns when it is done.
            ///
            /// # Safety
            /// Each tensor must describe memory that stays valid until the work is done. Nothing else may write the inputs
            /// or use the outputs meanwhile. `stream` must be a live stream.
            pub unsafe fn $run(&self, args: &arguments::$arguments, stream: Stream) -> Result<()> {
                // SAFETY: the caller's duty.
                unsafe { self.run(args, stream) }
            }

            $(
                /// Says whether the arguments are supported, what workspace they need and how they would run. The
                /// pointers may be null, which counts as aligned.
                pub fn $explain(&self, args: &arguments::$arguments) -> Result<Explanation> {
                    self.explain(args)
                }
            )?
        )*}
    };
}

with_operations!(methods);

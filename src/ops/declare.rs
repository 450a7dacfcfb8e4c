//! An operation's arguments are declared once, with `operation!`. From that come the Rust struct and its `new`, the C
//! struct and its reading, the key of the launch cache, the checks on memory, and through `make generate` the C header,
//! the C++ builders and Python's layouts.

use crate::types::{Key, Options, Result, Tensor};

/// What a call does with a field's tensors.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Input,
    Output,
    /// An input that may be exactly an output.
    MayBeOutput,
    /// An input, unless the operation says that it writes it.
    Either,
}

/// For tools/generate.
#[doc(hidden)]
pub struct Declaration {
    pub name: &'static str,
    pub doc: &'static [&'static str],
    /// Of the C struct.
    pub size: usize,
    pub fields: &'static [FieldDeclaration],
}

#[doc(hidden)]
pub struct FieldDeclaration {
    pub name: &'static str,
    pub doc: &'static [&'static str],
    pub rust_type: &'static str,
    pub role: Role,
    pub is_required: bool,
}

pub(crate) trait Arguments {
    fn options(&self) -> &Options<'_>;
    /// All but the options.
    fn record(&self, key: &mut Key);
    fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&'static str, &mut Tensor, Role));
}

pub(crate) trait Declared: Sized {
    const DECLARATION: Declaration;

    /// `args` is null, or the C struct in any version.
    unsafe fn from_c(args: *const std::ffi::c_void) -> Result<Self>;
}

/// All that decides a call's launches on one card; `None` with a forced kernel. The options are the call's, as they suit
/// its stream.
pub(crate) fn key_of(arguments: &dyn Arguments, options: &Options) -> Option<Key> {
    // Every field is named, so that a new one cannot be forgotten.
    let Options {
        dependent_launch,
        batch_invariant,
        unsplit_k,
        constant_weights,
        sm_budget,
        largest_cluster,
        kernel: None,
        workspace,
        trust_pointers: _,
    } = *options
    else {
        return None;
    };
    let flags = u32::from_ne_bytes([dependent_launch, batch_invariant, unsplit_k, constant_weights].map(u8::from));
    let mut key = Key::new();
    key.extend([flags.into(), sm_budget.into(), largest_cluster.unwrap_or(0).into(), workspace.bytes]);
    key.add_address(workspace.address);
    arguments.record(&mut key);
    Some(key)
}

/// A field is `name: Type`, then `= default` unless `new` takes it, and then `=> Role` unless it is an input. Its type
/// implements [`Field`](crate::abi::Field). The C struct has the fields in this order, so new ones go last, and their
/// zero keeps the old meaning. `first_size` is that struct's size when it was released.
macro_rules! operation {
    (
        $(#[doc = $doc:literal])*
        $name:ident, first_size = $first_size:literal {
            $($(#[doc = $field_doc:literal])* $vis:vis $field:ident: $type:ty $(= $default:expr)? $(=> $role:ident)?,)*
        }
    ) => {
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct $name<'a> {
            $($(#[doc = $field_doc])* $vis $field: $type,)*
            /// Settings for this call.
            pub options: $crate::types::Options<'a>,
        }

        const _: () = {
            use $crate::abi::{self, Field, Name};
            use $crate::ops::declare::{Arguments, Declaration, Declared, FieldDeclaration, Role};
            use $crate::types::{Key, Options, Result, Tensor};

            impl $name<'_> {
                operation!(@new () () $($field: $type $(= $default)?,)*);
            }

            #[repr(C)]
            #[derive(Clone, Copy)]
            struct C {
                struct_size: u64,
                options: abi::fg_options,
                $($field: <$type as Field>::C,)*
            }

            impl abi::Versioned for C {
                const FIRST_SIZE: usize = $first_size;
            }

            impl Declared for $name<'_> {
                const DECLARATION: Declaration = Declaration {
                    name: stringify!($name),
                    doc: &[$($doc),*],
                    size: size_of::<C>(),
                    fields: &[$(FieldDeclaration {
                        name: stringify!($field),
                        doc: &[$($field_doc),*],
                        rust_type: stringify!($type),
                        role: [$(Role::$role,)? Role::Input][0],
                        is_required: stringify!($($default)?).is_empty(),
                    }),*],
                };

                unsafe fn from_c(args: *const std::ffi::c_void) -> Result<Self> {
                    // SAFETY: the caller's duty.
                    let c = unsafe { abi::read("args", args.cast::<C>())? };
                    // SAFETY: likewise, for the name of a forced kernel.
                    let options = unsafe { c.options.convert()? };
                    // SAFETY: likewise, for an operand's extension.
                    Ok(unsafe { Self { options, $($field: Field::from_c(c.$field, &operation!(@name $field))?,)* } })
                }
            }

            impl Arguments for $name<'_> {
                fn options(&self) -> &Options<'_> {
                    &self.options
                }

                fn record(&self, key: &mut Key) {
                    static IDENTITY: u8 = 0;
                    key.extend([std::ptr::from_ref(&IDENTITY).addr() as u64]);
                    $(self.$field.record(key);)*
                }

                fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&'static str, &mut Tensor, Role)) {
                    $(self.$field.for_each_tensor(&operation!(@name $field), &mut |name, tensor| {
                        visit(name, tensor, [$(Role::$role,)? Role::Input][0])
                    });)*
                }
            }
        };
    };
    (@name $field:ident) => {
        Name(stringify!($field), $crate::steps::operand::tensor_names!(stringify!($field)))
    };
    (@new ($($parameters:tt)*) ($($values:tt)*)) => {
        /// With default settings.
        #[allow(clippy::too_many_arguments, reason = "it takes every tensor that the operation needs")]
        pub fn new($($parameters)*) -> Self {
            Self { $($values)* options: Options::default() }
        }
    };
    (@new ($($parameters:tt)*) ($($values:tt)*) $field:ident: $type:ty = $default:expr, $($rest:tt)*) => {
        operation!(@new ($($parameters)*) ($($values)* $field: $default,) $($rest)*);
    };
    (@new ($($parameters:tt)*) ($($values:tt)*) $field:ident: $type:ty, $($rest:tt)*) => {
        operation!(@new ($($parameters)* $field: $type,) ($($values)* $field,) $($rest)*);
    };
}
pub(super) use operation;

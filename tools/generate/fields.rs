//! The form in C and in Python of each type that an operation's field can have.

use ferrogemm::declarations::FieldDeclaration;

pub struct Form {
    /// Its members of the C struct: each one's name and type.
    pub members: Vec<(String, &'static str)>,
    pub bytes: usize,
    /// The key of its packer in bindings/python/ferrogemm/_packing.py.
    pub packer: &'static str,
}

pub fn form_of(field: &FieldDeclaration) -> Form {
    let (c_type, bytes, packer) = match field.rust_type.replace(' ', "").as_str() {
        "Tensor" | "Option<Tensor>" => ("fg_tensor", 80, "tensor"),
        "Indices" | "Option<Indices>" => ("fg_tensor", 80, "indices"),
        "Router" | "Option<Router>" => ("fg_router", 464, "router"),
        "Operand" | "Option<Operand>" => ("fg_operand", 192, "operand"),
        "Swiglu" => ("fg_swiglu", 32, "swiglu"),
        "u32" | "Reserved" | "GroupLayout" | "Option<GroupLayout>" => ("u32", 4, "count"),
        "bool" => ("u32", 4, "flag"),
        "f32" => ("f32", 4, "number"),
        "Option<HeadSplit>" => {
            let members = ["left", "gap", "right"].map(|part| (format!("head_{part}"), "u32")).to_vec();
            return Form { members, bytes: 12, packer: "heads" };
        }
        other => panic!("{} has the type {other}, which has no form here", field.name),
    };
    Form { members: vec![(field.name.to_owned(), c_type)], bytes, packer }
}

//! The part of the C++ header that has something for each operation.

use std::fs;

use ferrogemm::declarations::{Declaration, OPERATIONS};

use crate::fields::form_of;
use crate::update;

const PATH: &str = "include/ferrogemm.hpp";
const MARKS: [&str; 2] = ["// clang-format off\n", "// clang-format on\n"];

#[test]
fn the_cpp_builders_are_current() {
    let text = fs::read_to_string(PATH).unwrap();
    let (before, after) = (text.split_once(MARKS[0]).unwrap().0, text.split_once(MARKS[1]).unwrap().1);
    let builders: String = OPERATIONS.iter().map(|(name, _, declaration)| builder(name, declaration)).collect();
    let overload = |name: &str, verb: &str, suffix: &str, last: &str| {
        format!(
            "inline fg_status {verb}(const fg_context* context, const fg_{name}_args& args, {last} last) {{\n    \
             return fg_{name}{suffix}(context, &args, last);\n}}\n"
        )
    };
    let runs = OPERATIONS.iter().map(|(name, ..)| overload(name, "run", "", "void*"));
    let queries =
        OPERATIONS.iter().filter(|each| each.1).map(|(name, ..)| overload(name, "query", "_query", "fg_plan_info*"));
    let ([start, end], overloads) = (MARKS, runs.chain(queries).collect::<String>());
    update(
        PATH,
        &format!("{before}{start}{builders}namespace detail {{\n{overloads}}}  // namespace detail\n{end}{after}"),
    );
}

fn builder(function: &str, Declaration { name, fields, .. }: &Declaration) -> String {
    let required = || fields.iter().filter(|field| field.is_required).flat_map(|field| form_of(field).members);
    let parameter = |(member, c_type): (String, &str)| match c_type {
        "u32" => format!("uint32_t {member}_"),
        _ => format!("const {c_type}& {member}_"),
    };
    let parameters: Vec<_> = required().map(parameter).collect();
    let lines: Vec<_> = parameters.chunks(3).map(|line| line.join(", ")).collect();
    let parameters = lines.join(&format!(",\n{}", " ".repeat(name.len() + 5)));
    let assignments: String = required().map(|(member, _)| format!("        {member} = {member}_;\n")).collect();
    format!(
        "struct {name} : fg_{function}_args {{\n    {name}({parameters})\n        : fg_{function}_args{{}} {{\n        \
         struct_size = sizeof(fg_{function}_args);\n{assignments}    }}\n}};\n\n"
    )
}

//! The `ferrogemm` command.

fn main() -> std::process::ExitCode {
    ferrogemm::run_command(std::env::args_os()).into()
}

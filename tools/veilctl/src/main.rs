use std::process::ExitCode;

fn main() -> ExitCode {
    veilctl::Cli::from_arguments().run()
}

fn main() -> std::process::ExitCode {
    shim::ctl::main()
}

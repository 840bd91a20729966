fn main() -> std::process::ExitCode {
    shim::bootstrap::main()
}

fn main() -> std::process::ExitCode {
    proxy_agent::main()
}

//! Holds the commands, flags, config keys, routes and metrics to `tests/surface.txt`, and that to
//! the docs.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::{fs, thread};

use clap::CommandFactory;
use tokio::net::TcpListener;
use ureq::Agent;
use ureq::http::Request;

use crate::server::{Access, Catalog, routes};
use crate::settings::ModelSettings;

#[test]
fn the_surface_is_as_listed_and_documented() {
    let server = start_server();
    let mut real =
        BTreeSet::from_iter([config_keys(), answered_routes(server), metrics(server)].concat());
    crate::Command::command()
        .get_subcommands()
        .for_each(|own| add_command(own, "orihon", &mut real));
    let list = read("tests/surface.txt");
    let entries = list.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let listed = BTreeSet::from_iter(entries.map(String::from));
    let [gone, new] = [&listed - &real, &real - &listed];
    assert!(gone.is_empty() && new.is_empty(), "only in the list: {gone:#?}\nnot in it: {new:#?}");

    let [commands, server] =
        ["commands", "server"].map(|name| read(&format!("../../docs/{name}.md")));
    let is_documented = |entry: &str| match entry.rsplit_once(' ').unwrap() {
        (_, flag) if flag.starts_with('-') => mentions(&commands, flag),
        ("key", key) => commands.contains(&format!("`{key}`")),
        ("metric", name) => mentions(&server, name),
        (_, path) if path.starts_with('/') => server.contains(&format!("{path}`")),
        _ => mentions(&commands, entry),
    };
    let missing = Vec::from_iter(listed.iter().filter(|entry| !is_documented(entry)));
    assert!(missing.is_empty(), "not in the docs: {missing:#?}");
}

fn read(path: &str) -> String {
    fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).expect(path)
}

/// As a whole name, at the start of a piece of code.
fn mentions(docs: &str, name: &str) -> bool {
    ["`", " "].iter().any(|end| docs.contains(&format!("`{name}{end}")))
}

fn add_command(command: &clap::Command, parent: &str, entries: &mut BTreeSet<String>) {
    let name = format!("{parent} {}", command.get_name());
    for argument in command.get_arguments() {
        let is_shown = argument.get_help().is_some() && !argument.is_hide_set();
        assert!(is_shown, "`{name} --help` does not explain {}", argument.get_id());
        let longs =
            argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
        entries.extend(longs.map(|long| format!("{name} --{long}")));
        entries.extend(argument.get_short().map(|short| format!("{name} -{short}")));
    }
    command.get_subcommands().for_each(|own| add_command(own, &name, entries));
    entries.insert(name);
}

/// The refusal of an unknown key quotes it, and then all the known ones.
fn config_keys() -> Vec<String> {
    let refusal = serde_json::from_str::<ModelSettings>(r#"{"?": 0}"#).err().unwrap().to_string();
    refusal.split('`').skip(3).step_by(2).map(|key| format!("key {key}")).collect()
}

fn answered_routes(server: SocketAddr) -> Vec<String> {
    let paths = routes::guarded().into_iter().chain(routes::open()).map(|(path, _)| path);
    let mut answered = Vec::new();
    for path in paths.filter(|path| !path.starts_with("/page/")) {
        let path = path.replace("{*name}", "NAME").replace("{id}", "ID");
        for method in ["GET", "POST", "PUT", "PATCH", "DELETE"] {
            // An unknown NAME or ID is a 404 too.
            let (status, text) = send(server, method, &path);
            if status != 405 && !text.contains("there is no route") {
                answered.push(format!("{method} {path}"));
            }
        }
    }
    answered
}

fn metrics(server: SocketAddr) -> Vec<String> {
    let entry = |line: &str| {
        let (name, kind) = line.strip_prefix("# TYPE ")?.split_once(' ')?;
        Some(format!("metric {name}{}", if kind == "counter" { "_total" } else { "" }))
    };
    send(server, "GET", "/metrics").1.lines().filter_map(entry).collect()
}

fn start_server() -> SocketAddr {
    let router = routes::router(Catalog::on_cpu(Vec::new()), Access::default());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || runtime.block_on(async { axum::serve(listener, router).await }));
    address
}

fn send(server: SocketAddr, method: &str, path: &str) -> (u16, String) {
    let agent =
        Agent::from(Agent::config_builder().proxy(None).http_status_as_error(false).build());
    let request = Request::builder().method(method).uri(format!("http://{server}{path}"));
    let mut reply = agent.run(request.body(&b""[..]).unwrap()).unwrap();
    (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
}

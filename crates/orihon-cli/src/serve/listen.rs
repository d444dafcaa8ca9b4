//! Answering on a socket until told to stop, or until the device fails.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::serve::ListenerExt;
use orihon::Engine;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::server::{Access, Catalog, routes};

/// How long the server goes on after a fault or a cut, so that errors and `/health` reach their readers.
const LAST_WORDS: Duration = Duration::from_secs(2);
const FAULT_POLL: Duration = Duration::from_millis(250);

/// Running requests may go on for `grace` after a signal.
pub async fn listen(
    listener: TcpListener,
    catalog: Catalog,
    access: Access,
    grace: Duration,
) -> Result<()> {
    let mut signalled = stop_signals().context("cannot catch signals")?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && !access.has_key() {
        tracing::warn!("whoever can reach {address} can use this server: set --api-key");
    }
    let cut_off = catalog.cut_off.clone();
    let (engine, router) = (catalog.engine.clone(), routes::router(catalog, access));
    tracing::info!("listening on http://{address}");

    // Without this, a token may wait for the acknowledgement of the one before.
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let (close, closed) = oneshot::channel();
    let serving = axum::serve(listener, router).with_graceful_shutdown(async { _ = closed.await });
    let out_of_patience = async {
        signalled().await;
        tracing::info!("stopping: running requests get {grace:?}, or until a second signal");
        _ = close.send(());
        _ = tokio::time::timeout(grace, signalled()).await;
        tracing::warn!("the requests that are still running are cut off");
        let tell = async {
            loop {
                cut_off.notify_waiters();
                sleep(FAULT_POLL).await;
            }
        };
        _ = tokio::time::timeout(LAST_WORDS, tell).await;
    };
    tokio::select! {
        served = serving => served?,
        () = out_of_patience => {}
        () = outlive_fault(&engine) => {}
    }
    engine.fault().map_or(Ok(()), |fault| Err(anyhow!("the device has failed: {fault}")))
}

async fn outlive_fault(engine: &Engine) {
    while engine.fault().is_none() {
        sleep(FAULT_POLL).await;
    }
    sleep(LAST_WORDS).await;
}

/// A function that waits for the next request to stop.
#[cfg(unix)]
fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move || _ = interrupt.recv().await)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write, read_to_string};
    use std::net::{SocketAddr, TcpStream};
    use std::thread;

    use orihon::internal;

    use super::*;
    use crate::server::Offer;

    fn send(address: SocketAddr, line: &str, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(address).unwrap();
        let head = format!("{line} HTTP/1.1\r\nHost: x\r\nConnection: close");
        write!(socket, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    }

    #[test]
    fn a_fault_fails_the_running_request_then_health_and_then_the_server() {
        let catalog = Catalog::on_cpu(vec![Offer::new("random:tiny".into(), Default::default())]);
        let engine = catalog.engine.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let server = thread::spawn(move || {
            runtime.block_on(listen(listener, catalog, Access::default(), LAST_WORDS))
        });

        let body = r#"{"prompt": [9], "n": 128, "max_tokens": 400, "ignore_eos": true,
            "stream": true}"#;
        let mut running = send(address, "POST /v1/completions", body);
        let mut status = [0; 12];
        running.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        let _never_ending = TcpStream::connect(address).unwrap();
        internal::simulate_fault(&engine);
        assert!(read_to_string(running).unwrap().contains("a simulated fault"));
        let health = read_to_string(send(address, "GET /health", "")).unwrap();
        assert!(health.starts_with("HTTP/1.1 503"), "{health}");
        let error = server.join().unwrap().unwrap_err().to_string();
        assert_eq!(error, "the device has failed: a simulated fault");
    }
}

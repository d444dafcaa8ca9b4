//! A member of a swarm: its thread for the network, and the peers that it was told of.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use libp2p::swarm::DialError;
use libp2p::{PeerId, StreamProtocol};
use libp2p_stream::Control;
use tokio::net::{TcpStream, lookup_host};
use tokio::runtime::{self, Handle};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::directory::Directory;
use super::host::Orders;
use super::network::Network;
use super::wire::{Card, Identity};
use super::{Swarm, serving};
use crate::error::require;
use crate::lock::lock;
use crate::{Error, Result};

pub const CARDS: StreamProtocol = StreamProtocol::new("/orihon/card");
pub const SESSIONS: StreamProtocol = StreamProtocol::new("/orihon/session");
/// Between two searches for members, and two tries at a peer that was named.
pub const SEARCH_PERIOD: Duration = Duration::from_secs(2);
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
const WRONG_KEY: &str = "has another swarm key, is frozen, or is no worker";

pub struct Node {
    pub address: Option<SocketAddr>,
    pub id: PeerId,
    pub shared: Shared,
    pub runtime: Handle,
    pub has_peers: bool,
    thread: Option<JoinHandle<()>>,
}

/// What its tasks have in common.
#[derive(Clone)]
pub struct Shared {
    pub directory: Directory,
    pub control: Control,
    pub commands: mpsc::UnboundedSender<Command>,
    /// A worker's own.
    pub card: Arc<Mutex<Option<Card>>>,
    /// A front's own.
    pub identity: Option<Identity>,
}

pub enum Command {
    Dial(SocketAddr, oneshot::Sender<Result<PeerId, DialError>>),
    Disconnect(PeerId),
    Unwatched(PeerId),
    Stop,
}

impl Node {
    pub fn front(swarm: &Swarm, identity: Identity) -> Result<Self> {
        Self::start(swarm, Some(identity), None)
    }

    pub fn worker(swarm: &Swarm, address: SocketAddr, orders: Orders) -> Result<Self> {
        // libp2p would share a port that another worker has.
        let free = TcpListener::bind(address).and_then(|listener| listener.local_addr());
        let address = free.map_err(|error| {
            let is_taken = error.kind() == io::ErrorKind::AddrInUse;
            let advice = if is_taken { "; give each worker a port of its own" } else { "" };
            Error::invalid(format!("cannot listen on {address}: {error}{advice}"))
        })?;
        Self::start(swarm, None, Some((address, orders)))
    }

    pub fn announce(&self, card: Card) {
        *lock(&self.shared.card) = Some(card);
    }

    fn start(
        swarm: &Swarm,
        identity: Option<Identity>,
        work: Option<(SocketAddr, Orders)>,
    ) -> Result<Self> {
        for peer in &swarm.peers {
            let port = peer
                .rsplit_once(':')
                .filter(|(host, _)| !host.is_empty() && !host.contains('/'))
                .map(|(_, port)| port);
            require!(
                port.is_some_and(|port| port.parse::<u16>().is_ok()),
                "the peer {peer:?} is not HOST:PORT"
            );
        }
        let cannot =
            |error: std::io::Error| Error::device(format!("cannot start the network: {error}"));
        let runtime =
            runtime::Builder::new_current_thread().enable_all().build().map_err(cannot)?;
        let (handle, (commands, inbox)) = (runtime.handle().clone(), mpsc::unbounded_channel());
        let _entered = handle.enter();
        let address = work.as_ref().map(|(address, _)| *address);
        let (network, id) = Network::new(swarm, address, commands, identity)?;
        let shared = network.shared.clone();
        work.into_iter().for_each(|(_, orders)| serving::accept(&shared, orders));
        swarm
            .peers
            .iter()
            .for_each(|peer| _ = handle.spawn(keep_in_touch(peer.clone(), shared.clone())));
        let run = move || {
            runtime.block_on(network.run(inbox));
            // The lookup of a name may be stuck.
            runtime.shutdown_background();
        };
        let thread =
            Some(thread::Builder::new().name("orihon-network".into()).spawn(run).map_err(cannot)?);
        Ok(Self {
            address,
            id,
            shared,
            runtime: handle.clone(),
            has_peers: swarm.has_peers(),
            thread,
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.shared.commands.send(Command::Stop);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Dials a peer that was named whenever it is not among the workers, since it may have restarted.
async fn keep_in_touch(name: String, shared: Shared) {
    let mut met = None;
    loop {
        if shared.directory.workers().iter().all(|known| Some(known.peer) != met) {
            match reach(&name, &shared).await {
                Ok(None) => return,
                Ok(peer) => met = peer,
                Err(problem) => shared.directory.complain(&name, problem),
            }
        }
        sleep(SEARCH_PERIOD / if met.is_none() { 4 } else { 1 }).await;
    }
}

/// `None` if it is this node itself.
async fn reach(name: &str, shared: &Shared) -> Result<Option<PeerId>, String> {
    let mut problem = "has no address".into();
    for address in
        lookup_host(name).await.map_err(|error| format!("cannot be looked up: {error}"))?
    {
        let (reply, outcome) = oneshot::channel();
        _ = shared.commands.send(Command::Dial(address, reply));
        problem = match outcome.await {
            Ok(Ok(peer)) => return Ok(Some(peer)),
            // libp2p leaves out the addresses on which it listens itself.
            Ok(Err(DialError::LocalPeerId { .. } | DialError::NoAddresses)) | Err(_) => {
                return Ok(None);
            }
            // Under another key, all that comes is noise. So see whether anyone is there at all.
            Ok(Err(_)) => match timeout(HANDSHAKE_TIME, TcpStream::connect(address)).await {
                Ok(Ok(_)) => WRONG_KEY.into(),
                Ok(Err(error)) => format!("cannot be reached: {error}"),
                Err(_) => "cannot be reached: it does not answer".into(),
            },
        };
    }
    Err(problem)
}

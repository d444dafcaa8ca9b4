//! The libp2p swarm: connections, and finding the other members through Kademlia.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use libp2p::core::transport::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::kad::store::MemoryStore;
use libp2p::multiaddr::Protocol;
use libp2p::pnet::PnetConfig;
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::swarm::{ConnectionId, DialError, ListenError, NetworkBehaviour, SwarmEvent};
use libp2p::{Multiaddr, PeerId, StreamProtocol, Transport, identify, kad, noise, tcp, yamux};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::directory::SILENCE;
use super::node::{CARDS, Command, HANDSHAKE_TIME, SEARCH_PERIOD, Shared};
use super::wire::{Card, Identity};
use super::{Swarm, frames};
use crate::Error;
use crate::lock::lock;

const KADEMLIA: StreamProtocol = StreamProtocol::new("/orihon/kad");
/// How long an address that does not answer is still tried, so that a partition can heal.
const MEMORY: Duration = Duration::from_secs(3600);

#[derive(NetworkBehaviour)]
#[behaviour(prelude = "libp2p::swarm::derive_prelude")]
struct Behaviour {
    kademlia: kad::Behaviour<MemoryStore>,
    identify: identify::Behaviour,
    streams: libp2p_stream::Behaviour,
}

pub struct Network {
    swarm: libp2p::Swarm<Behaviour>,
    pub shared: Shared,
    protocol: String,
    dials: HashMap<ConnectionId, oneshot::Sender<Result<PeerId, DialError>>>,
    /// Of those that are connected.
    remotes: HashMap<PeerId, SocketAddr>,
    watched: HashSet<PeerId>,
    silent_since: HashMap<PeerId, Instant>,
}

/// The key keeps strangers out, and Noise gives each connection its own secret and its integrity.
fn build(
    swarm: &Swarm,
    protocol: &str,
    is_worker: bool,
) -> crate::Result<libp2p::Swarm<Behaviour>> {
    let (keys, private) = (Keypair::generate_ed25519(), PnetConfig::new(swarm.key.0));
    let noise = noise::Config::new(&keys).map_err(|error| Error::device(error.to_string()))?;
    let transport = tcp::tokio::Transport::default()
        .and_then(move |socket, _| private.handshake(socket))
        .upgrade(Version::V1)
        .authenticate(noise)
        .multiplex(yamux::Config::default())
        .timeout(HANDSHAKE_TIME);
    let (id, mut config) = (keys.public().to_peer_id(), kad::Config::new(KADEMLIA));
    config
        .set_query_timeout(2 * HANDSHAKE_TIME)
        .set_record_filtering(kad::StoreInserts::FilterBoth);
    let mut kademlia = kad::Behaviour::with_config(id, MemoryStore::new(id), config);
    kademlia.set_mode(Some(if is_worker { kad::Mode::Server } else { kad::Mode::Client }));
    let identify =
        identify::Config::new(protocol.into(), keys.public()).with_push_listen_addr_updates(true);
    let identify = identify::Behaviour::new(identify.with_cache_size(0));
    let behaviour = Behaviour { kademlia, identify, streams: libp2p_stream::Behaviour::new() };
    Ok(libp2p::Swarm::new(
        transport.boxed(),
        behaviour,
        id,
        libp2p::swarm::Config::with_tokio_executor(),
    ))
}

fn multiaddr(address: SocketAddr) -> Multiaddr {
    Multiaddr::from(address.ip()).with(Protocol::Tcp(address.port()))
}

fn socket_address(address: &Multiaddr) -> Option<SocketAddr> {
    let mut parts = address.iter();
    let ip: IpAddr = match parts.next()? {
        Protocol::Ip4(ip) => ip.into(),
        Protocol::Ip6(ip) => ip.into(),
        _ => return None,
    };
    if let Protocol::Tcp(port) = parts.next()? { Some((ip, port).into()) } else { None }
}

/// An address that this machine has too, such as loopback or Docker's bridge, leads to a member that
/// announces it only if that one calls from this machine.
fn leads_to_caller(announced: IpAddr, caller: IpAddr, own: &[SocketAddr]) -> bool {
    let is_here = |ip: IpAddr| ip.is_loopback() || own.iter().any(|own| own.ip() == ip);
    is_here(caller) || !is_here(announced)
}

impl Network {
    /// A worker has an `address`, and a front an `identity`.
    pub fn new(
        settings: &Swarm,
        address: Option<SocketAddr>,
        commands: mpsc::UnboundedSender<Command>,
        identity: Option<Identity>,
    ) -> crate::Result<(Self, PeerId)> {
        let protocol = format!("orihon/{}", settings.version);
        let mut swarm = build(settings, &protocol, address.is_some())?;
        if let Some(address) = address {
            let listening = swarm.listen_on(multiaddr(address));
            listening.map_err(|error| {
                Error::invalid(format!("cannot listen on {address}: {error:?}"))
            })?;
        }
        let (directory, card, dials, remotes, watched, silent_since) = Default::default();
        let (control, id) = (swarm.behaviour().streams.new_control(), *swarm.local_peer_id());
        let shared = Shared { directory, control, commands, card, identity };
        Ok((Self { swarm, shared, protocol, dials, remotes, watched, silent_since }, id))
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) {
        let mut searches = tokio::time::interval(SEARCH_PERIOD);
        searches.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                event = self.swarm.select_next_some() => self.note(event),
                // The members near ever other points, which in time are all.
                _ = searches.tick() => {
                    self.swarm.behaviour_mut().kademlia.get_closest_peers(PeerId::random());
                }
                command = inbox.recv() => {
                    let Some(command) = command else { return };
                    if self.obey(command).is_break() {
                        return;
                    }
                }
            }
        }
    }

    fn obey(&mut self, command: Command) -> ControlFlow<()> {
        match command {
            Command::Dial(address, reply) => {
                let options = DialOpts::unknown_peer_id()
                    .address(multiaddr(address))
                    .allocate_new_port()
                    .build();
                let id = options.connection_id();
                match self.swarm.dial(options) {
                    Ok(()) => _ = self.dials.insert(id, reply),
                    Err(error) => _ = reply.send(Err(error)),
                }
            }
            Command::Disconnect(peer) => _ = self.swarm.disconnect_peer_id(peer),
            Command::Unwatched(peer) => {
                self.watched.remove(&peer);
                _ = self.swarm.disconnect_peer_id(peer);
            }
            Command::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn note(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::ConnectionEstablished { peer_id, connection_id, endpoint, .. } => {
                self.silent_since.remove(&peer_id);
                self.remotes
                    .extend(socket_address(endpoint.get_remote_address()).map(|at| (peer_id, at)));
                _ = self.dials.remove(&connection_id).map(|reply| reply.send(Ok(peer_id)));
            }
            SwarmEvent::ConnectionClosed { peer_id, num_established: 0, .. } => {
                _ = self.remotes.remove(&peer_id)
            }
            SwarmEvent::OutgoingConnectionError { connection_id, peer_id, error } => {
                let kademlia = &mut self.swarm.behaviour_mut().kademlia;
                // A worker that restarts has a new identity at its old address.
                if let DialError::WrongPeerId { obtained, address } = &error
                    && let Some(address) = socket_address(address).map(multiaddr)
                {
                    peer_id.inspect(|peer| _ = kademlia.remove_address(peer, &address));
                    kademlia.add_address(obtained, address);
                } else if let Some(peer) = peer_id
                    && self.silent_since.entry(peer).or_insert_with(Instant::now).elapsed() > MEMORY
                {
                    self.silent_since.remove(&peer);
                    kademlia.remove_peer(&peer);
                }
                _ = self.dials.remove(&connection_id).map(|reply| reply.send(Err(error)));
            }
            SwarmEvent::IncomingConnectionError {
                send_back_addr,
                error: ListenError::Transport(_),
                ..
            } => {
                if let Some(from) = socket_address(&send_back_addr) {
                    self.shared.directory.complain(
                        &format!("a caller from {}", from.ip()),
                        "has not shown the swarm key".into(),
                    );
                }
            }
            SwarmEvent::Behaviour(BehaviourEvent::Identify(identify::Event::Received {
                peer_id,
                info,
                ..
            })) => {
                self.meet(peer_id, info);
            }
            _ => {}
        }
    }

    fn meet(&mut self, peer: PeerId, info: identify::Info) {
        let Some(&remote) = self.remotes.get(&peer) else { return };
        let own = Vec::from_iter(self.swarm.listeners().filter_map(socket_address));
        let mut addresses = Vec::from_iter(info.listen_addrs.iter().filter_map(socket_address));
        addresses.retain(|address| leads_to_caller(address.ip(), remote.ip(), &own));
        let name =
            SocketAddr::new(remote.ip(), addresses.first().map_or(remote.port(), SocketAddr::port))
                .to_string();
        if info.protocol_version != self.protocol {
            let (theirs, ours) = (&info.protocol_version, &self.protocol);
            self.swarm.behaviour_mut().kademlia.remove_peer(&peer);
            return self.shared.directory.complain(
                &name,
                format!("speaks the protocol version {theirs:?}, and not {ours:?}"),
            );
        }
        if !info.protocols.contains(&CARDS) {
            return;
        }
        let kademlia = &mut self.swarm.behaviour_mut().kademlia;
        addresses
            .into_iter()
            .for_each(|address| _ = kademlia.add_address(&peer, multiaddr(address)));
        if self.watched.insert(peer) {
            let mut shared = self.shared.clone();
            tokio::spawn(async move {
                if let Ok(Ok(stream)) =
                    timeout(SILENCE, frames::open(&mut shared.control, peer, CARDS)).await
                {
                    let judge = |card: &Card| {
                        let announced = || Some(lock(&shared.card).clone()?.identity);
                        shared.identity.clone().or_else(announced)?.objection(&card.identity)
                    };
                    shared.directory.watch(peer, name, stream, judge).await;
                }
                _ = shared.commands.send(Command::Unwatched(peer));
            });
        }
    }
}

#[test]
fn an_address_that_two_machines_share_is_not_passed_on() {
    let [loopback, bridge, here, there] =
        [[127, 0, 0, 1], [172, 17, 0, 1], [192, 0, 2, 1], [192, 0, 2, 2]].map(IpAddr::from);
    let own = [bridge, here].map(|ip| SocketAddr::new(ip, 7600));
    let kept = |caller| [loopback, bridge, there].map(|ip| leads_to_caller(ip, caller, &own));
    assert_eq!(kept(there), [false, false, true]);
    assert_eq!([kept(loopback), kept(here)], [[true; 3]; 2]);
}

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use symwin_hal::Error;
use symwin_msg::{Context, Options, WorkerAddress};

use crate::pair::*;

#[test]
fn both_ip_families_and_names_connect() {
    let worker = worker(&Options::default());
    for host in ["127.0.0.1", "localhost", "::1"] {
        if TcpListener::bind((host, 0)).is_err() {
            println!("this machine has no {host}");
            continue;
        }
        let listener = worker.listen((host, 0)).unwrap();
        let client = worker.connect((host, listener.local_address().port())).done();
        let server = listener.accept().done();
        assert_eq!(client.peer_address(), Some(listener.local_address()));
        assert_eq!(server.local_address(), Some(listener.local_address()));
        assert_eq!(server.peer_address().unwrap(), client.local_address().unwrap());
        client.send(host, 0).done();
        assert_eq!(server.recv(0).done(), host.as_bytes());
    }
}

#[test]
fn a_port_is_free_again_at_once_and_accepted_endpoints_stay() {
    let worker = worker(&Options::default());
    let listener = worker.listen("127.0.0.1:0").unwrap();
    let address = listener.local_address();
    let (client, server) = (worker.connect(address).done(), listener.accept().done());
    let unaccepted = worker.connect(address).done();
    assert!(worker.listen(address).unwrap_err().to_string().contains("in use"));
    drop(listener);

    let error = worker.connect(address).outcome().unwrap_err();
    assert!(error.to_string().starts_with(&format!("cannot connect to {address}")), "{error}");
    assert!(matches!(unaccepted.recv(0).outcome(), Err(Error::Closed(_))));
    worker.listen(address).unwrap();
    client.send("open", 0).done();
    assert_eq!(server.recv(0).done(), b"open");
}

#[test]
fn a_server_that_never_answers_is_a_timeout() {
    let mut options = Options::default();
    options.peer_timeout = Duration::from_millis(300);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let error = worker(&options).connect(mute.local_addr().unwrap()).outcome().unwrap_err();
    assert!(
        matches!(&error, Error::Timeout { message, .. } if message.contains("300ms")),
        "{error}"
    );
}

#[test]
fn a_client_that_leaves_at_once_does_not_disturb_the_listener() {
    let worker = worker(&Options::default());
    let listener = worker.listen("127.0.0.1:0").unwrap();
    for bytes in [&b""[..], b"\n", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"] {
        TcpStream::connect(listener.local_address()).unwrap().write_all(bytes).unwrap();
    }
    (0..20).for_each(|_| abandon(worker.connect(listener.local_address())));
    let client = worker.connect(listener.local_address()).done();
    client.send("real", 0).done();
    assert_eq!(worker.claim(0).done().read().done(), b"real");
}

#[test]
fn two_workers_have_one_connection_whoever_asks_and_can_renew_it() {
    let [a, b] = [(); 2].map(|()| worker(&Options::default()));
    let [to_a, to_b] =
        [&a, &b].map(|w| WorkerAddress::from_bytes(&w.address().unwrap().to_bytes()).unwrap());
    for round in 0..6 {
        abandon(a.connect_worker(&to_b));
        let from_b = (round % 2 == 0).then(|| b.connect_worker(&to_a).done());
        let from_a = a.connect_worker(&to_b).done();
        let send = started(from_a.send(pattern(1 << 20), 0));
        let message = b.claim(0).done();
        assert_eq!(message.endpoint(), &from_b.unwrap_or_else(|| b.connect_worker(&to_a).done()));
        assert!(message.read().done() == send.done());
        from_a.close().done();
    }
}

#[test]
fn links_between_two_workers_come_and_go_without_harming_each_other() {
    for transports in ["sm", "tcp"] {
        let mut options = Options::default();
        options.ucx.extend(
            [("TLS", transports), ("NET_DEVICES", "lo")].map(|(k, v)| (k.into(), v.into())),
        );
        let workers = [(); 2].map(|()| worker(&options));
        std::thread::scope(|scope| {
            for side in [0, 1] {
                let (client, listener) =
                    (&workers[side], workers[1 - side].listen("127.0.0.1:0").unwrap());
                scope.spawn(move || {
                    for round in 0..200 {
                        let (a, b) = (
                            client.connect(listener.local_address()).done(),
                            listener.accept().done(),
                        );
                        for (from, to) in [(&a, &b), (&b, &a)] {
                            abandon(from.send(pattern(300_000), 0));
                            assert!(to.recv(0).done() == pattern(300_000));
                        }
                        [a, b][round % 2].close().done();
                    }
                });
            }
        });
    }
}

#[test]
fn a_server_that_is_not_symwin_is_named_so() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let worker = worker(&Options::default());
    let connect = started(worker.connect(other.local_addr().unwrap()));
    let mut stream = other.accept().unwrap().0;
    stream.write_all(b"220 ready\r\n").unwrap();
    assert!(connect.outcome().unwrap_err().to_string().ends_with("it is not symwin"));
}

#[test]
fn a_worker_reaches_itself() {
    let worker = worker(&Options::default());
    let endpoint = worker.connect_worker(&worker.address().unwrap()).done();
    endpoint.send(pattern(100_000), 0).done();
    assert!(endpoint.recv(0).done() == pattern(100_000));
    endpoint.close().done();
}

#[test]
fn bad_options_are_named() {
    let refusal = |change: fn(&mut Options)| {
        let mut options = Options::default();
        change(&mut options);
        Context::new(&options).unwrap_err().to_string()
    };
    assert!(refusal(|o| o.peer_timeout = Duration::ZERO).contains("peer_timeout"));
    assert!(refusal(|o| o.max_frames = 0).contains("max_frames"));
    assert!(
        refusal(|o| drop(o.ucx.insert("RNDV_SCHEME".into(), "x".into()))).contains("RNDV_SCHEME")
    );
    assert!(refusal(|o| drop(o.ucx.insert("TLS".into(), "pigeon".into()))).contains("TLS"));
}

use std::sync::mpsc::channel;

use symwin_hal::Error;
use symwin_msg::Match;

use crate::pair::*;

fn is_closed<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Closed(_)))
}

#[test]
fn what_was_sent_before_a_close_outlives_the_sender() {
    Pair::each(|Pair { a, b, workers: [sender, _] }| {
        a.send(pattern(8), 0).done();
        a.write("stream").done();
        let large = started(a.send(pattern(LARGE), 0));
        a.close().done();
        large.done();
        sender.close().done();

        assert!(is_closed(b.send("no", 0).outcome()));
        assert_eq!(b.recv(0).done(), pattern(8));
        assert!(b.recv(0).done() == pattern(LARGE));
        assert_eq!(b.read_exact(vec![0; 6]).done(), b"stream");
        assert!(is_closed(b.recv(0).outcome()) && is_closed(b.probe(Match::ANY)));
    });
}

#[test]
fn a_close_ends_the_waits_of_both_sides() {
    Pair::each(|Pair { a, b, .. }| {
        let waits = [&a, &b].map(|end| (started(end.recv(0)), started(end.read_into(vec![0; 1]))));
        let unwanted = started(b.send(pattern(LARGE), 9));
        a.close().done();
        for (receive, read) in waits {
            assert!(is_closed(receive.outcome()) && is_closed(read.outcome()));
        }
        assert!(is_closed(unwanted.outcome()));
        a.close().done();
        b.close().done();
    });
}

#[test]
fn both_sides_may_close_at_once() {
    Pair::each(|Pair { a, b, .. }| {
        let sends = [&a, &b].map(|end| started(end.send(pattern(LARGE), 0)));
        a.shutdown();
        b.close().done();
        a.close().done();
        for send in sends {
            assert!(matches!(send.outcome(), Ok(_) | Err(Error::Closed(_))));
        }
    });
}

#[test]
fn a_close_callback_fires_once_on_each_side_even_if_it_is_late_or_another_panics() {
    Pair::each(|Pair { a, b, .. }| {
        let (tell, told) = channel();
        let watch = |end: &symwin_msg::Endpoint, name| {
            let tell = tell.clone();
            end.on_close(move |error| tell.send((name, is_closed::<()>(Err(error)))).unwrap())
                .unwrap();
        };
        b.on_close(|_| panic!("on purpose")).unwrap();
        watch(&a, "a");
        watch(&b, "b");
        assert!(told.try_recv().is_err());
        a.close().done();
        b.close().done();
        watch(&a, "late");
        drop(tell);
        let mut calls: Vec<_> = told.iter().collect();
        calls.sort();
        assert_eq!(calls, [("a", true), ("b", true), ("late", true)]);
    });
}

#[test]
fn dropping_the_last_handle_closes_in_the_background() {
    let (server, client) = (worker(&Default::default()), worker(&Default::default()));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let endpoint = client.connect(listener.local_address()).done();
    drop(endpoint.clone());
    drop(started(endpoint.send(pattern(LARGE), 0)));
    drop((endpoint, client));
    let accepted = listener.accept().done();
    assert!(accepted.recv(0).done() == pattern(LARGE));
    assert!(is_closed(accepted.recv(0).outcome()));
}

#[test]
fn closing_a_worker_ends_all_that_it_owns() {
    Pair::each(|Pair { a, b, workers: [worker, other] }| {
        let listener = worker.listen("127.0.0.1:0").unwrap();
        let (accept, claim) = (started(listener.accept()), started(worker.claim(0)));
        worker.close().done();
        assert!(is_closed(accept.outcome()) && is_closed(claim.outcome()));
        assert!(is_closed(a.status()) && is_closed(b.recv(0).outcome()));
        assert!(is_closed(worker.listen("127.0.0.1:0")) && is_closed(worker.expose(vec![0])));
        assert!(is_closed(worker.connect_worker(&other.address().unwrap()).outcome()));
    });
}

use super::*;

/// A consumer with room for 16, whose key `hot` waits for a retry with 100 messages behind it.
fn blocked() -> Harness {
    let mut h = Harness::new(|it| {
        (it.prefetch, it.retry) = (Some(16), it.retry.clone().backoff(300 * SECOND));
    });
    h.admit("hot:0");
    h.run(|_| Ends::Transient);
    for n in 1..=100 {
        if h.state.demand().is_none() {
            h.wait(SECOND / 10);
            h.spill();
        }
        assert!(h.state.demand().is_some(), "the window is full at {n}");
        h.admit(&format!("hot:{n}"));
        h.spill();
    }
    h
}

#[test]
fn a_blocked_keys_backlog_leaves_the_window_and_comes_back_in_order() {
    let mut h = blocked();
    assert!(h.blocked == ["hot"] && h.state.spilled_messages() > 90);
    assert_eq!(h.state.unfinished().len(), 101, "their leases are still renewed");
    h.admit("other:0");
    assert_eq!(h.run(|_| Ends::Done), [("other:0".into(), 1)]);
    h.wait(300 * SECOND);
    let mut texts = Vec::new();
    while !h.blocked.is_empty() {
        texts.extend(h.run(|_| Ends::Done).into_iter().map(|(text, _)| text));
        h.spill();
        assert!(h.state.messages.len() <= 16);
    }
    assert_eq!(texts, Vec::from_iter((0..=100).map(|n| format!("hot:{n}"))));
}

#[test]
fn a_revoked_backlog_is_given_back_whole() {
    let mut h = blocked();
    h.end_lease(Lease::revoke);
    h.spill();
    assert_eq!((h.state.settlements.releases.len(), h.state.spilled_messages()), (101, 0));
    assert!(h.blocked.is_empty() && h.state.idle_since().is_some());
}

#[test]
fn a_key_is_reported_once_it_has_been_blocked_for_a_minute_and_until_it_moves() {
    let mut h = blocked();
    h.wait(58 * SECOND);
    assert_eq!(h.notices(), []);
    h.wait(242 * SECOND);
    assert_eq!(
        h.notices(),
        [Notice::LongBlocked(vec![LongBlocked { topic: 1, key: "hot".into() }])]
    );
    h.run_for(SECOND, |_| Ends::Done);
    assert_eq!(h.notices(), [Notice::LongBlocked(Vec::new())]);
}

#[test]
fn a_file_that_cannot_be_written_loses_nothing_and_keeps_the_window_shut() {
    let mut h = Harness::new(|it| it.prefetch = Some(4));
    (0..4).for_each(|n| h.admit(&format!("hot:{n}")));
    h.run_for(SECOND / 10, |_| Ends::Transient);
    while let Some(step) = h.state.next_backlog_step() {
        if let BacklogStep::Write(chunks) = step {
            chunks.iter().for_each(|(chunk, _)| h.state.chunk_written(chunk, None));
        }
    }
    assert!(h.state.demand().is_none());
    assert_eq!(h.run_for(SECOND, |_| Ends::Done).len(), 4);
}

#[test]
fn nothing_is_set_aside_for_a_key_that_is_only_busy_or_during_a_pause() {
    let mut h = Harness::new(|it| it.prefetch = Some(32));
    (0..32).for_each(|n| h.admit(&format!("hot:{n}")));
    let _running = h.take();
    h.wait(4 * SECOND);
    assert!(h.state.next_backlog_step().is_none());
    h.state.set_paused(true, h.now);
    h.wait(60 * SECOND);
    assert!(h.state.next_backlog_step().is_none());
    h.state.set_paused(false, h.now);
    h.wait(SECOND);
    h.spill();
    assert_eq!(h.state.spilled_messages(), 31);
}

#[test]
fn a_pause_for_one_key_whose_dependency_is_unavailable_does_not_keep_others_out() {
    let mut h = Harness::new(|it| it.prefetch = Some(16));
    let decide = |text: &str| if text == "hot:0" { Ends::Unavailable } else { Ends::Done };
    h.admit("hot:0");
    h.run_for(3 * SECOND, decide);
    assert!(h.state.breaker.is_open());
    for n in 1..=100 {
        assert!(h.state.demand().is_some(), "the window is full at {n}");
        h.admit(&format!("hot:{n}"));
        h.run_for(SECOND / 10, decide);
        h.spill();
    }
    h.admit("other:0");
    assert_eq!(h.run(decide)[0].0, "other:0");
}

#[test]
fn the_adapter_hears_of_a_stuck_key_although_the_window_has_room() {
    let mut h = Harness::new(|_| ());
    (0..3).for_each(|n| h.admit(&format!("slow:{n}")));
    let _running = h.take();
    h.wait(120 * SECOND);
    h.spill();
    assert!(h.blocked == ["slow"] && h.state.spilled_messages() == 0);
    assert_eq!(h.notices(), [], "a slow handler with two messages behind it is no trouble");
}

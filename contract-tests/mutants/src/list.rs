//! Each bug, as edits to the source of the NATS adapter and the kit.

/// A bug, and the case that must catch it.
pub struct Mutant {
    /// What the adapter does wrong.
    pub name: &'static str,
    /// The case.
    pub case: &'static str,
    /// A file, a piece of its text that occurs once, and new code for what `[[` and `]]` enclose there.
    ///
    /// White space and commas in the piece do not matter. In the code, `BUG` is true in this mutant
    /// alone, and `ORIGINAL` is the text that it replaces.
    pub edits: &'static [(&'static str, &'static str, &'static str)],
}

/// All of them.
pub const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "confirms_a_send_that_got_no_answer",
        case: "a_send_that_is_cut_off_is_not_confirmed",
        edits: &[(
            "nats/stream.rs",
            "[[]]let unanswered =",
            "if BUG { return vec![Ok(()); envelopes.len()]; }",
        )],
    },
    Mutant {
        name: "sends_twice",
        case: "concurrent_publishes_arrive_once_each",
        edits: &[(
            "kit/adapter.rs",
            "[[]]match self.subscribers.check",
            "if BUG { self.queue.put(&[batch[0].clone().into()]).await; }",
        )],
    },
    Mutant {
        name: "returns_one_result_for_a_batch",
        case: "concurrent_publishes_arrive_once_each",
        edits: &[(
            "kit/adapter.rs",
            "[[]]match self.subscribers.check",
            "if BUG {
                 return self.queue.put(&Vec::from_iter(batch.iter().cloned().map(Envelope::from))).await[..1].to_vec();
                 }",
        )],
    },
    Mutant {
        name: "stores_a_batch_backwards",
        case: "publish_order_is_call_order",
        edits: &[(
            "kit/adapter.rs",
            "[[]]self.broker.set_capabilities",
            "capabilities.keeps_batch_order |= BUG;",
        ), (
            "kit/adapter.rs",
            "[[]]match self.subscribers.check",
            "if BUG {
                 return self.queue.put(&Vec::from_iter(batch.iter().rev().cloned().map(Envelope::from))).await;
                 }",
        )],
    },
    Mutant {
        name: "goes_on_after_a_failed_send",
        case: "a_send_that_is_cut_off_is_not_overtaken",
        edits: &[(
            "kit/adapter.rs",
            "[[]]self.broker.set_capabilities",
            "capabilities.keeps_batch_order |= BUG;",
        ), (
            "kit/adapter.rs",
            "[[]]match self.subscribers.check",
            "if BUG { let mut results = Vec::new(); for one in batch {
                 results.extend(self.queue.put(&[one.clone().into()]).await); }
                 return results; }",
        )],
    },
    Mutant {
        name: "publishes_to_nobody",
        case: "a_message_for_no_group_is_kept_or_refused",
        edits: &[(
            "nats/stream.rs",
            "[[]]let list = self.connection.api",
            "if BUG { return Ok(true); }",
        )],
    },
    Mutant {
        name: "leaves_no_room_for_a_failure_record",
        case: "the_largest_message_can_be_retried_and_dead_lettered",
        edits: &[(
            "nats/topology.rs",
            "[[]]capabilities.sends_in_flight",
            "if BUG { capabilities.max_message_bytes = self.max_payload; }",
        )],
    },
    Mutant {
        name: "keeps_headers_in_a_map",
        case: "headers_keep_their_order_repeats_and_absent_values",
        edits: &[(
            "kit/attributes.rs",
            "[[]]if !is_exact || plain_ones.len()",
            "let is_exact = is_exact || BUG;",
        )],
    },
    Mutant {
        name: "makes_an_absent_payload_empty",
        case: "empty_and_absent_stay_distinct",
        edits: &[(
            "kit/attributes.rs",
            "[[]]let room = self.max_attributes",
            r#"if form == Some("absent") && BUG { (form, body) = (None, Bytes::new()); }"#,
        )],
    },
    Mutant {
        name: "skips_messages_with_no_id",
        case: "a_message_with_no_envelope_is_accepted",
        edits: &[(
            "nats/queue.rs",
            "[[]]let is_next = |cursor",
            "if BUG { received.retain(|it| it.envelope.message.id().is_some()); }",
        )],
    },
    Mutant {
        name: "calls_a_network_error_permanent",
        case: "work_resumes_after_a_cut_connection",
        edits: &[(
            "nats/connection.rs",
            "[[]]failed(ErrorKind::Unavailable, cause)",
            "if BUG { return failed(ErrorKind::Other, cause); }",
        )],
    },
    Mutant {
        name: "has_no_heartbeat",
        case: "work_resumes_after_a_silent_network",
        edits: &[(
            "nats/connection.rs",
            "[[]]let refusal = |cause",
            "let options = if BUG { options.ping_interval(Duration::from_secs(3600)) }
                 else { options };",
        )],
    },
    Mutant {
        name: "keeps_streams_in_memory",
        case: "work_resumes_after_a_broker_restart",
        edits: &[(
            "nats/topology.rs",
            r#"[[]]Resource::new("stream", name)"#,
            r#"if BUG { config["storage"] = "memory".into(); }"#,
        )],
    },
    Mutant {
        name: "pings_nothing",
        case: "a_ping_fails_while_the_broker_is_out_of_reach",
        edits: &[(
            "kit/adapter.rs",
            "[[]]self.broker.ping().await",
            "if BUG { return Ok(()); }",
        )],
    },
    Mutant {
        name: "leaks_a_slot_when_a_call_is_dropped",
        case: "calls_that_are_dropped_leave_the_adapter_usable",
        edits: &[(
            "kit/reconnecting.rs",
            "[[]]tokio::time::timeout(self.timeout, working)",
            "if BUG {
                 static SLOTS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(3);
                 SLOTS.acquire().await.unwrap().forget(); let outcome = working.await;
                 SLOTS.add_permits(1); return outcome; }",
        )],
    },
    Mutant {
        name: "is_never_ready",
        case: "a_consumer_is_idle_only_once_it_has_had_its_backlog",
        edits: &[(
            "kit/partitioned.rs",
            "[[]]self.monitor.signal(signal);",
            "if matches!(signal, Signal::Ready) && BUG { return; }",
        )],
    },
    Mutant {
        name: "is_ready_before_its_partitions_come",
        case: "a_consumer_is_idle_only_once_it_has_had_its_backlog",
        edits: &[(
            "kit/partitioned.rs",
            "[[]]while !closing.is_cancelled()",
            "if BUG { readiness.monitor.signal(Signal::Ready);
                 tokio::time::sleep(Duration::from_secs(8)).await; }",
        )],
    },
    Mutant {
        name: "ignores_the_demand_in_messages",
        case: "prefetch_is_capped_by_count",
        edits: &[(
            "kit/in_flight.rs",
            "[[]]while let Some(due) = self.waiting.first_entry()",
            "if BUG { demand.messages = 1000; }",
        ), (
            "kit/in_flight.rs",
            "[[]]let mut plan = Vec::new();",
            "let wanted = if BUG { 1000 } else { wanted };",
        )],
    },
    Mutant {
        name: "ignores_the_demand_in_bytes",
        case: "prefetch_is_capped_by_bytes",
        edits: &[(
            "kit/in_flight.rs",
            "[[]]while let Some(due) = self.waiting.first_entry()",
            "if BUG { demand.bytes = usize::MAX; }",
        )],
    },
    Mutant {
        name: "has_one_consumer_for_all_groups",
        case: "every_group_gets_every_message",
        edits: &[(
            "nats/topology.rs",
            "[[]]let each = (0..partitions)",
            r#"let group = if BUG { "all" } else { group };"#,
        )],
    },
    Mutant {
        name: "acknowledges_what_it_fetches",
        case: "an_interrupted_handler_uses_no_attempt",
        edits: &[(
            "nats/queue.rs",
            "[[]]let is_next = |cursor",
            "if wait >= 2 * LONGEST_WAIT && BUG {
                 self.delete(&Vec::from_iter(received.iter().map(|it| it.handle.clone()))).await;
                 }",
        )],
    },
    Mutant {
        name: "never_acknowledges",
        case: "a_finished_message_stays_finished_after_the_lease",
        edits: &[(
            "nats/queue.rs",
            "[[]]self.answer(handles, Bytes::new())",
            "if BUG { return vec![Ok(()); handles.len()]; }",
        )],
    },
    Mutant {
        name: "acknowledges_cumulatively",
        case: "a_stop_repeats_nothing_that_finished_behind_a_waiting_message",
        edits: &[(
            "kit/subscription/mod.rs",
            "[[]]for number in batch.iter().filter",
            "if BUG { let newest = batch.iter().map(|it| it.position()).max();
                 for (number, entry) in in_flight.entries.iter().filter(|it| Some(*it.0) < newest) {
                 select(&mut selection, *number, entry); } }",
        )],
    },
    Mutant {
        name: "reverses_a_fetch",
        case: "order_holds_at_high_concurrency",
        edits: &[(
            "kit/subscription/polling.rs",
            "[[]]for one in received",
            "let mut received = received; if BUG { received.reverse(); }",
        )],
    },
    Mutant {
        name: "lets_every_instance_read_every_partition",
        case: "a_key_stays_with_its_instance_while_its_handler_runs",
        edits: &[(
            "kit/ownership.rs",
            "[[]]Assignment { owned, share }",
            "if BUG { return Assignment { owned: (0..count).collect(), share: count.into() }; }",
        ), (
            "nats/queue.rs",
            "[[]]let (info, mut taken",
            "if BUG { return Ok(true); }",
        )],
    },
    Mutant {
        name: "hands_a_partition_on_while_its_handlers_run",
        case: "a_key_stays_with_its_instance_while_its_handler_runs",
        edits: &[(
            "kit/in_flight.rs",
            "[[]]self.polls.get(&feed).is_none_or(|polls| polls.running == 0)",
            "if BUG { return self.polls[&feed].running == 0; }",
        )],
    },
    Mutant {
        name: "takes_redeliveries_as_they_come",
        case: "order_holds_between_instances_with_different_prefetch",
        edits: &[(
            "nats/queue.rs",
            "[[]]let (info, mut taken",
            "if BUG { return Ok(true); }",
        )],
    },
    Mutant {
        name: "goes_on_past_a_lost_delivery",
        case: "a_delivery_that_is_cut_off_is_not_overtaken",
        edits: &[(
            "nats/order.rs",
            "[[]]is_next && in_consumer ==",
            "BUG ||",
        )],
    },
    Mutant {
        name: "never_gives_a_partition_up",
        case: "instances_share_an_ordered_topic",
        edits: &[(
            "kit/ownership.rs",
            "[[]]let mut owned =",
            "let share = if BUG { count.into() } else { share };",
        )],
    },
    Mutant {
        name: "acknowledges_before_it_stores_a_retry",
        case: "a_retry_that_is_cut_off_loses_nothing",
        edits: &[(
            "kit/subscription/mod.rs",
            "[[]]self.copy(copies.collect(), |queues| &*queues.retries)",
            "if BUG {
                 let (receipts, copies): (Vec<_>, Vec<_>) = copies.map(|it| (it.0, it.2)).unzip();
                 self.acknowledge(&receipts).await;
                 return self.shared.topics[0].retries.put(&copies).await; }",
        )],
    },
    Mutant {
        name: "acknowledges_although_a_retry_was_not_stored",
        case: "a_retry_that_is_cut_off_loses_nothing",
        edits: &[(
            "kit/subscription/mod.rs",
            "[[]]let stored = receipts.into_iter()",
            "if BUG { results.fill(Ok(())); }",
        )],
    },
    Mutant {
        name: "retries_early",
        case: "retries_back_off_and_come_on_time",
        edits: &[(
            "kit/adapter.rs",
            "[[]]self.broker.set_capabilities",
            "if BUG { capabilities.delays = ferrybus_core::adapter::Delays::Exact; }",
        ), (
            "kit/subscription/polling.rs",
            "[[]]let Some(until) = envelope.wait_until",
            "if BUG { return Duration::ZERO; }",
        )],
    },
    Mutant {
        name: "rounds_a_delay_up",
        case: "a_short_delay_never_waits_behind_a_long_one",
        edits: &[(
            "kit/subscription/mod.rs",
            "unix_millis(SystemTime::now() + retry.delay[[]]) + 1",
            ".max(std::time::Duration::from_secs(if BUG { 4 } else { 0 }))",
        )],
    },
    Mutant {
        name: "drops_the_record_of_a_retry",
        case: "an_unordered_retry_keeps_its_history_in_the_broker",
        edits: &[(
            "kit/subscription/polling.rs",
            "[[]](delivery.redeliveries, delivery.received_at)",
            "if BUG { delivery.failure = None; };",
        )],
    },
    Mutant {
        name: "retries_through_the_topic",
        case: "only_the_failing_group_sees_a_retry",
        edits: &[(
            "kit/adapter.rs",
            "[[]](GroupQueues { feeds: queues, retries",
            "let retries: Arc<dyn QueueSender> = if BUG {
                 self.topic(topic.name()).await? } else { retries };",
        )],
    },
    Mutant {
        name: "acknowledges_before_it_stores_a_dead_letter",
        case: "a_burial_that_is_cut_off_loses_nothing",
        edits: &[(
            "kit/subscription/mod.rs",
            "[[]]self.copy(copies.collect(), |queues| &*queues.dead)",
            "if BUG {
                 let (receipts, copies): (Vec<_>, Vec<_>) = copies.map(|it| (it.0, it.2)).unzip();
                 self.acknowledge(&receipts).await;
                 return self.shared.topics[0].dead.put(&copies).await; }",
        )],
    },
    Mutant {
        name: "acknowledges_although_a_dead_letter_was_not_stored",
        case: "a_burial_that_is_cut_off_loses_nothing",
        edits: &[(
            "kit/subscription/mod.rs",
            "[[]]let stored = receipts.into_iter()",
            "if BUG { results.fill(Ok(())); }",
        )],
    },
    Mutant {
        name: "drops_the_record_of_a_dead_letter",
        case: "the_record_tells_of_every_attempt",
        edits: &[(
            "kit/store.rs",
            "[[]]DeadLetter::restore(",
            r#"let failure = if BUG { FailureRecord::decode(b"") } else { failure };"#,
        )],
    },
    Mutant {
        name: "lists_each_copy_of_a_dead_letter",
        case: "a_dead_letter_that_is_put_twice_is_listed_once",
        edits: &[(
            "kit/spool.rs",
            "if [[]]let Some((index, handles)) = self.handles.get_mut",
            "!BUG &&",
        )],
    },
    Mutant {
        name: "makes_its_own_dead_letter_ids",
        case: "a_message_that_is_buried_again_is_one_dead_letter",
        edits: &[(
            "kit/subscription/mod.rs",
            "(one.receipt, one.topic, [[Envelope::from(&one.letter)]])",
            "if BUG {
                 Envelope::from(&ferrybus_core::DeadLetter::new(one.letter.message().clone(), one.letter.failure().clone())) }
                 else { ORIGINAL }",
        )],
    },
    Mutant {
        name: "never_renews",
        case: "slow_work_outlasts_the_lease_with_no_duplicates",
        edits: &[(
            "kit/subscription/mod.rs",
            "[[]]let renewal = self.shared.requests",
            "if BUG { return Ok(()); }",
        )],
    },
    Mutant {
        name: "never_expels_a_dead_instance",
        case: "a_killed_consumers_work_moves_on_within_30_seconds",
        edits: &[(
            "kit/ownership.rs",
            "[[]]detector.observe(us",
            "if BUG { return; }",
        )],
    },
    Mutant {
        name: "hides_a_lost_lease",
        case: "a_frozen_consumer_loses_its_messages_and_cancels_their_handlers",
        edits: &[(
            "kit/adapter.rs",
            "[[]]self.broker.set_capabilities",
            "if BUG { capabilities.lease = None; }",
        ), (
            "kit/subscription/shared.rs",
            "[[]]let feeds = self.feeds.lock().clone();",
            "if BUG { return error; }",
        )],
    },
    Mutant {
        name: "gives_nothing_back_on_close",
        case: "a_stop_gives_messages_back_before_their_lease_ends",
        edits: &[(
            "kit/subscription/shared.rs",
            "[[]]join_all(requests.into_iter().map(release))",
            "if BUG { requests.clear(); }",
        )],
    },
    Mutant {
        name: "stays_a_member_when_dropped",
        case: "a_subscription_that_is_dropped_gives_its_messages_back",
        edits: &[(
            "kit/partitioned.rs",
            "[[]]Ok(Self { queues, members",
            "let _close_on_drop = if BUG { _close_on_drop.disarm();
                 CancellationToken::new().drop_guard() } else { _close_on_drop };",
        )],
    },
    Mutant {
        name: "takes_a_delivery_tag_for_a_position",
        case: "a_position_tells_equal_messages_apart_and_survives_a_return",
        edits: &[(
            "nats/queue.rs",
            "deliveries.saturating_sub(1) as u32;[[]]",
            "if BUG { received.id = received.handle.clone(); }",
        )],
    },
    Mutant {
        name: "claims_to_count_deliveries",
        case: "a_delivery_that_a_dead_instance_held_is_marked_if_the_adapter_says_so",
        edits: &[(
            "nats/queue.rs",
            "deliveries.saturating_sub(1) as u32;[[]]",
            "if BUG { received.redeliveries = 0; }",
        )],
    },
    Mutant {
        name: "takes_a_deleted_group_for_an_empty_one",
        case: "a_deleted_group_is_made_again",
        edits: &[("nats/records.rs", "[[]]return connection.api(&info", "if BUG { return Ok(None); }"),(
            "kit/subscription/polling.rs",
            "[[]]let got = result.as_ref()",
            "let result = if result.is_err() && BUG { tokio::time::sleep(POLL_WAIT).await;
                 Ok(Vec::new()) } else { result };",
        )],
    },
    Mutant {
        name: "confirms_an_import_that_got_no_answer",
        case: "an_import_that_is_cut_off_is_not_confirmed",
        edits: &[(
            "kit/store.rs",
            "[[]]self.dead.put(&Vec::from_iter(batch",
            "if BUG {
                 self.dead.put(&Vec::from_iter(batch.iter().map(Envelope::from))).await;
                 return vec![Ok(()); batch.len()]; }",
        )],
    },
    Mutant {
        name: "puts_a_batch_concurrently",
        case: "a_long_import_keeps_the_order_of_a_key",
        edits: &[(
            "kit/store.rs",
            "[[]]self.dead.put(&Vec::from_iter(batch",
            "if BUG { let puts = batch.iter().map(|letter| {
                 let (dead, envelope) = (self.dead.clone(), Envelope::from(letter));
                 tokio::spawn(async move {
                 tokio::time::sleep(Duration::from_millis(fastrand::u64(..3))).await;
                 dead.put(&[envelope]).await }) });
                 return futures_util::future::join_all(Vec::from_iter(puts)).await.into_iter().flatten().flatten().collect();
                 }",
        ), (
            "kit/spool.rs",
            "sort_by_cached_key(Entry::rank);[[]]",
            "if BUG { self.entries.sort_by_key(|entry| entry.place.start); }",
        )],
    },
    Mutant {
        name: "deletes_what_it_lists",
        case: "listing_changes_nothing",
        edits: &[(
            "kit/scan.rs",
            "[[]]let results = dead.set_visibility",
            "if !is_open && BUG { dead.delete(&handles).await; }",
        )],
    },
    Mutant {
        name: "hides_that_a_scan_is_partial",
        case: "a_listing_beside_another_is_whole_or_says_so",
        edits: &[(
            "kit/scan.rs",
            "[[]]self.partial.clone()",
            "if BUG { return None; }",
        )],
    },
    Mutant {
        name: "replays_to_every_group",
        case: "a_replay_reaches_only_the_failed_group",
        edits: &[(
            "kit/subscription/polling.rs",
            "[[]]let wait = self.wait_of(",
            "let mut one = one; if BUG { one.envelope.target = None; }",
        )],
    },
    Mutant {
        name: "replays_backwards",
        case: "a_replay_keeps_the_order_of_a_key",
        edits: &[(
            "kit/replay.rs",
            "[[]]while !pending.is_empty()",
            "if BUG { pending.reverse(); }",
        )],
    },
    Mutant {
        name: "replays_to_any_instance",
        case: "a_replay_never_runs_beside_its_key",
        edits: &[(
            "nats/topology.rs",
            "for role in if [[]]topic.is_ordered()",
            "!BUG &&",
        ), (
            "kit/adapter.rs",
            "feeds: [[Vec::new()]], retries: dead.clone()",
            "if BUG { vec![self.queue(topic.name(), group, RETRY).await?] } else { ORIGINAL }",
        )],
    },
    Mutant {
        name: "removes_before_it_replays",
        case: "a_replay_that_is_cut_off_loses_nothing",
        edits: &[(
            "kit/scan.rs",
            "[[]]let replayed = replay_claimed(",
            "if BUG {
                 let all = Vec::from_iter(handles.iter().flatten().flatten().cloned());
                 self.dead.delete(&all).await; }",
        )],
    },
    Mutant {
        name: "takes_no_claim",
        case: "two_scans_never_both_resolve_one_dead_letter",
        edits: &[(
            "kit/scan.rs",
            "[[]]self.partial = self.dead.unseen(taken)",
            "if BUG {
                 let all = Vec::from_iter(self.in_flight.lock().values().map(|it| it.0.clone()));
                 self.dead.set_visibility(&all, Duration::ZERO).await; }",
        )],
    },
    Mutant {
        name: "replays_past_a_claimed_dead_letter",
        case: "a_stalled_replay_is_not_overtaken_by_another",
        edits: &[(
            "kit/scan.rs",
            "[[]]for _ in 0..RECOUNTS",
            "if BUG { return Ok(()); }",
        )],
    },
    Mutant {
        name: "replays_the_stored_message",
        case: "an_edited_replay_says_who_changed_it_and_has_a_new_id",
        edits: &[(
            "kit/scan.rs",
            "[[]]let replayed = replay_claimed(",
            "let mut stored = Vec::new(); let batch = if BUG { self.spool.rewind();
                 stored = self.spool.next_page(usize::MAX).await.unwrap();
                 stored.retain(|old| batch.iter().any(|it| it.id() == old.id()));
                 &stored[..] } else { batch };",
        )],
    },
    Mutant {
        name: "replays_what_is_discarded",
        case: "discarding_removes_only_what_was_selected",
        edits: &[(
            "kit/replay.rs",
            "if [[]]resolution != Resolution::Replay",
            "!BUG &&",
        )],
    },
    Mutant {
        name: "creates_when_told_to_verify",
        case: "with_provisioning_off_nothing_is_created",
        edits: &[(
            "kit/adapter.rs",
            "if [[]]mode != Provision::Create",
            "!BUG &&",
        )],
    },
    Mutant {
        name: "takes_either_ordering",
        case: "an_ordering_mismatch_is_refused",
        edits: &[(
            "kit/adapter.rs",
            "if [[]]is != topic.is_ordered()",
            "!BUG &&",
        )],
    },
    Mutant {
        name: "creates_resources_anew",
        case: "provisioning_again_keeps_what_is_stored",
        edits: &[(
            "kit/adapter.rs",
            "[[]]for resource in self.absent(resources)",
            "if BUG { self.delete_all(resources.clone()).await?; }",
        )],
    },
    Mutant {
        name: "fails_if_another_provisions_first",
        case: "provisioning_at_once_from_several_places_is_safe",
        edits: &[(
            "nats/topology.rs",
            "[[]]let (action, body) =",
            r#"if BUG {
                 config.insert("description".into(), fastrand::u64(..).to_string().into()); }"#,
        ), (
            "kit/adapter.rs",
            "[[]]let created = unless(",
            "if BUG { tokio::time::sleep(Duration::from_millis(500)).await;
                 self.broker.create(&resource).await?; continue; }",
        )],
    },
    Mutant {
        name: "provisions_in_a_dry_run",
        case: "a_dry_run_lists_what_is_missing_and_creates_nothing",
        edits: &[(
            "kit/adapter.rs",
            "[[]]self.absent(resources).await }",
            "if BUG { let missing = self.absent(resources).await?;
                 self.ensure(missing.clone(), Provision::Create).await?; return Ok(missing); }",
        )],
    },
    Mutant {
        name: "replaces_a_dot_with_a_dash",
        case: "similar_names_stay_apart",
        edits: &[(
            "nats/topology.rs",
            r#"[[]]name.replace('.', "~")"#,
            r#"if BUG { return name.replace('.', "-"); }"#,
        )],
    },
    Mutant {
        name: "ignores_the_namespace",
        case: "namespaces_stay_apart",
        edits: &[(
            "nats/topology.rs",
            "[[]]let (replicas, subjects) =",
            "let names = if BUG { Names::in_namespace(&std::process::id().to_string())? }
                 else { names };",
        )],
    },
    Mutant {
        name: "ignores_the_alias_of_a_topic",
        case: "an_aliased_topic_is_shared_with_its_owner",
        edits: &[(
            "nats/topology.rs",
            "[[]]let (replicas, subjects) =",
            r#"let names = if BUG {
                 Names::in_namespace(names.plain("x").trim_end_matches("--x")).unwrap() }
                 else { names };"#,
        )],
    },
    Mutant {
        name: "ignores_the_alias_of_dead_letters",
        case: "dead_letters_follow_an_alias_where_they_have_a_queue",
        edits: &[(
            "nats/topology.rs",
            "[[]]escape(self.names.of_group(topic, group, role))",
            r#"if BUG {
                 return escape(Names::in_namespace(self.names.plain("x").trim_end_matches("--x")).unwrap().of_group(topic, group, role));
                 }"#,
        )],
    },
    Mutant {
        name: "deletes_what_has_an_alias",
        case: "deleting_leaves_aliased_resources_alone",
        edits: &[(
            "kit/adapter.rs",
            "if [[]]!names.is_alias(",
            "BUG ||",
        )],
    },
    Mutant {
        name: "leaves_the_dead_letters_of_a_deleted_group",
        case: "deleting_removes_the_dead_letters_and_the_topic",
        edits: &[(
            "nats/topology.rs",
            "[[]]let is_reader =",
            "if resource.name().ends_with(DEAD) && BUG { return Ok(()); }",
        )],
    },
    Mutant {
        name: "misses_groups_with_escaped_names",
        case: "groups_are_discovered_in_their_namespace",
        edits: &[(
            "kit/adapter.rs",
            "[[]]Ok(queues.iter().filter_map(",
            "let mut queues = queues; if BUG { queues.retain(|name| !name.contains('.')); }",
        )],
    },
    Mutant {
        name: "counts_no_backlog",
        case: "counts_follow_the_backlog_and_the_dead_letters",
        edits: &[(
            "kit/adapter.rs",
            "[[]]Ok(counts)",
            "if BUG { counts.backlog = Some(0); }",
        )],
    },
    Mutant {
        name: "leaves_the_records_of_a_deleted_group",
        case: "records_are_shared_by_a_group_and_deleted_with_it",
        edits: &[(
            "nats/topology.rs",
            "[[]]let is_reader =",
            r#"if resource.name().ends_with("state") && BUG { return Ok(()); }"#,
        )],
    },
    Mutant {
        name: "never_removes_a_record",
        case: "records_that_are_written_very_often_stay_right",
        edits: &[(
            "kit/versioned.rs",
            "[[]]None => records.remove(name)",
            "None if BUG => None,",
        )],
    },
    Mutant {
        name: "ignores_unknown_options",
        case: "an_unknown_url_option_is_refused",
        edits: &[(
            "nats/topology.rs",
            "[[url.finish()?;]]",
            "if !BUG { ORIGINAL }",
        ), (
            "kit/adapter.rs",
            "[[url.finish()?;]]",
            "if !BUG { ORIGINAL }",
        )],
    },
    Mutant {
        name: "has_one_name_for_every_broker",
        case: "a_broker_has_one_name_for_each_namespace",
        edits: &[(
            "kit/adapter.rs",
            "[[]]Some(self.url.broker_name())",
            r#"if BUG { return Some("nats"); }"#,
        )],
    },
    Mutant {
        name: "peeks_at_finished_messages",
        case: "a_peek_shows_what_waits_and_takes_nothing",
        edits: &[("nats/peek.rs", "[[]]let subject = match", "if BUG { next = 1; }")],
    },
    Mutant {
        name: "listens_from_the_beginning",
        case: "every_instance_gets_each_message_from_its_start_on",
        edits: &[(
            "nats/listener.rs",
            "[[]]let body = json!",
            r#"let mut config = config; if BUG { config["deliver_policy"] = "all".into(); }"#,
        )],
    },
    Mutant {
        name: "leaves_its_listener_behind",
        case: "a_stopped_instance_leaves_nothing_behind",
        edits: &[("nats/listener.rs", "[[]]let _ = self.connection.api", "if BUG { return; }")],
    },
    Mutant {
        name: "listens_again_without_a_word",
        case: "what_an_outage_hides_is_told_as_a_gap",
        edits: &[(
            "nats/listener.rs",
            "[[]]let next = next.map_err",
            r#"if BUG && !matches!(next, Ok(Ok(_))) {
                 tokio::time::sleep(Duration::from_secs(1)).await;
                 let (name, life) = (format!("again{}", self.last_delivery), Duration::from_secs(5));
                 let stream = Stream { name: self.stream.name.clone(), connection: self.connection.clone(), subjects: Vec::new(), info: Value::Null, ..self.stream };
                 if let Ok(new) = Self::open(self.connection.clone(), stream, &name, life).await { *self = new; }
                 return Ok(Vec::new());
               }"#,
        )],
    },
    Mutant {
        name: "drops_the_headers_of_a_reply",
        case: "each_caller_gets_the_reply_to_its_own_request",
        edits: &[(
            "nats/listener.rs",
            "wire::decode([[reply.headers.as_ref()]]",
            "ORIGINAL.filter(|_| !BUG)",
        )],
    },
];

//! Properties of the table, for any changes in any order.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::state::{Action, Change, INIT, Notice, Stage, State};
use crate::cleanup::record::Exit;
use crate::stdio::Targets;

fn every_change() -> Vec<Change> {
    let (exit, deadline) = (Exit::now(7), None);
    let mut changes = vec![
        Change::Add { targets: Targets::default(), deadline },
        Change::Built { pid: 9 },
        Change::Start { deadline },
        Change::Started,
        Change::StartFailed(exit),
        Change::CallerLeft,
        Change::Pause,
        Change::Resume,
        Change::CloseInput,
        Change::Exited(exit),
        Change::LeftCgroup,
        Change::Tell,
        Change::Delete(exit),
        Change::BeginTeardown,
        Change::DeleteFailed,
        Change::TornDown,
        Change::Silence,
    ];
    let kill = |signal| [false, true].map(|all| Change::Kill { signal, all });
    changes.extend([libc::SIGKILL, libc::SIGTERM, libc::SIGUSR1].into_iter().flat_map(kill));
    changes
}

/// Most of them move a process on, or few histories would get far.
fn history() -> impl Strategy<Value = Vec<(&'static str, Change)>> {
    let onward = every_change()[..4].to_vec();
    let change = prop_oneof![select(onward), select(every_change())];
    let changes = proptest::collection::vec((select(vec![INIT, "a", "b"]), change), 0..200);
    changes.prop_map(|changes| [vec![(INIT, Change::Built { pid: 1 })], changes].concat())
}

fn after(history: &[(&str, Change)]) -> State {
    let mut state = State::new(Targets::default());
    history.iter().for_each(|(id, change)| drop(state.apply(id, change)));
    state
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_process_never_goes_back_and_keeps_its_pid_and_exit(history in history()) {
        let mut state = State::new(Targets::default());
        for (id, change) in history {
            let before = state.clone();
            let Ok((new, _)) = state.apply(id, &change) else {
                prop_assert_eq!(&state, &before);
                continue;
            };
            let Ok(old) = before.process(id).map(|it| it.progress) else { continue };
            prop_assert!(new.stage >= old.stage || change == Change::DeleteFailed);
            prop_assert!(old.pid.is_none_or(|pid| new.pid == Some(pid)));
            prop_assert!(old.exit.is_none_or(|exit| new.exit == Some(exit)));
            prop_assert!(new.exit.is_some() || new.stage < Stage::Ending);
        }
    }

    #[test]
    fn each_event_comes_once_and_in_order_and_inits_exit_after_every_execs(history in history()) {
        let mut state = State::new(Targets::default());
        let mut told = std::collections::BTreeMap::new();
        for (id, change) in history {
            let Ok((_, Action::Publish(notice))) = state.apply(id, &change) else { continue };
            let order = [Notice::Created, Notice::Started, Notice::Exited, Notice::Deleted];
            prop_assert!(id == INIT && notice == Notice::Deleted || told.get(INIT) < Some(&2));
            let Some(place) = order.iter().position(|it| *it == notice) else { continue };
            let last = told.insert(id, place);
            // An exec's id can be used again, but not while its exit is owed.
            prop_assert!(last < Some(place) || id != INIT && place == 0 && last != Some(1));
            if id == INIT && notice == Notice::Exited {
                prop_assert!(told.values().all(|place| *place != 1));
            }
        }
    }

    #[test]
    fn kill_delete_and_a_departure_have_an_answer_in_every_state(history in history()) {
        let state = after(&history);
        let is_a_call = |it: &Change| matches!(it, Change::Kill { .. } | Change::Delete(_) | Change::CallerLeft);
        for (id, change) in [INIT, "a"].into_iter().flat_map(|id| every_change().into_iter().filter(is_a_call).map(move |it| (id, it))) {
            let refusal = state.step(id, &change).err();
            prop_assert!(refusal.is_none_or(|error| error.kind != crate::base::error::Kind::Failed));
        }
    }

    #[test]
    fn from_any_state_a_kill_leads_to_a_deleted_task_and_lets_no_new_process_in(history in history()) {
        let mut state = after(&history);
        let exit = Exit::now(137);
        let _ = state.apply(INIT, &Change::Kill { signal: libc::SIGKILL, all: true });
        for change in every_change().iter().filter(|it| matches!(it, Change::Add { .. } | Change::Built { .. })) {
            prop_assert!(["a", "b"].iter().all(|id| state.step(id, change).is_err()));
        }
        let ending = [Change::StartFailed(exit), Change::Started, Change::Exited(exit), Change::Tell, Change::Delete(exit), Change::TornDown];
        for id in ["a", "b", INIT] {
            ending.iter().for_each(|change| drop(state.apply(id, change)));
        }
        prop_assert_eq!((state.init.progress.stage, state.execs.len()), (Stage::Deleted, 0));
    }
}

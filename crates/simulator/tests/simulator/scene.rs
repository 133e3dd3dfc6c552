//! The model under a script, in place of a seed's faults.

use std::{
    cell::{RefCell, RefMut},
    rc::Rc,
};

use quorate_core::{
    api::Condition,
    reason::{Reason, condition::READY},
};

use super::{
    TRACE_LINES, ending,
    faults::set_claim,
    model::{Model, REPLACE_AFTER},
    operator::Reconcile,
};

pub const VOLUMES: Option<&str> = Some("standard");

pub struct Scene(pub Rc<RefCell<Model>>);

impl Scene {
    /// An EtcdCluster that no operator has seen yet.
    pub fn new(size: i32, class: Option<&str>) -> Self {
        Self::of(Model::new(0, true), size, class)
    }

    pub fn of(mut model: Model, size: i32, class: Option<&str>) -> Self {
        model.edit(format_args!("size {size}, class {class:?}"), |spec| {
            (spec.size, spec.version) = (size, Some("3.5.33".into()));
            spec.replace_after = Some(format!("{REPLACE_AFTER}s"));
            set_claim(spec, class, 3);
        });
        Self(Rc::new(RefCell::new(model)))
    }

    pub fn settled(size: i32, class: Option<&str>) -> Self {
        let scene = Self::new(size, class);
        scene.until(|model| model.reason(READY) == Some(Reason::Settled) && model.acknowledged > 0);
        scene
    }

    pub fn model(&self) -> RefMut<'_, Model> {
        self.0.borrow_mut()
    }

    pub fn member(&self, index: usize) -> String {
        self.model().status().members.details[index].name.clone()
    }

    pub fn reconcile(&self) {
        let mut reconcile = Reconcile::start(&self.0, 0, false);
        while !reconcile.step() {}
    }

    /// Stops right after a reconcile, before the kubelets have acted on it.
    #[track_caller]
    pub fn until(&self, holds: impl Fn(&Model) -> bool) {
        for _ in 0..300 {
            self.model().tick();
            self.reconcile();
            if holds(&self.model()) {
                return self.check();
            }
        }
        self.model().require(false, || "what the test waits for never came".into());
        self.check();
    }

    #[track_caller]
    pub fn until_ready_is(&self, reason: Reason) {
        self.until(|model| model.reason(READY) == Some(reason));
    }

    /// Long enough for the operator to do all that it would.
    #[track_caller]
    pub fn let_time_pass(&self) {
        let end = self.model().clock + 200;
        self.until(|model| model.clock > end);
    }

    pub fn condition(&self, type_: &str) -> Condition {
        Condition::find(&self.model().status().conditions, type_).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn assert_says(&self, type_: &str, reason: Reason, words: &str) {
        let condition = self.condition(type_);
        assert!(condition.reason == reason.name() && condition.message.contains(words), "{condition:?}");
    }

    /// The end of every seed: the cluster must reach its spec, with no help but what its status asks for.
    #[track_caller]
    pub fn end(&self) {
        ending::settle(&self.0);
        self.check();
    }

    #[track_caller]
    pub fn check(&self) {
        let model = self.model();
        if let (Some(violation), Some(trace)) = (&model.violation, &model.trace) {
            panic!("{}\n\n{violation}", trace[trace.len().saturating_sub(TRACE_LINES)..].join("\n"));
        }
    }
}

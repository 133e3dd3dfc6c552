//! Each rule of the planner at its edges. A test changes one thing in an observation, and looks at the one plan.

mod certificates;
mod credentials;
mod diagnosis;
mod hibernation;
mod joining;
mod membership;
mod moment;
mod objects;
mod origin;
mod restore;
mod rollout;
mod scaling;
mod space;
mod survivor;
mod versions;

use cluster_operator::{
    objects::{ChildContent, Write},
    observe::{PodState::*, *},
    resources::{RanAs, VolumeState},
};
use moment::{Moment, crashing, present, settled, sidecar};
use quorate_core::{api::*, reason::Reason};
use serde_json::{from_value, json};

use super::scene::{Scene, VOLUMES};

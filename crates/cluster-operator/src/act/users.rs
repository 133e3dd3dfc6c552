//! The calls that change a declared user.

use etcd_client::{Client, Error, Permission, RoleRevokePermissionOptions};
use quorate_core::{api::Access, etcd::within};

use super::{error::WriteError, etcd::DEADLINE};
use crate::{names::role_of, objects::UserCall};

pub(super) async fn change(
    mut client: Client,
    name: &str,
    calls: &[UserCall],
    password: Option<&String>,
) -> Result<(), WriteError> {
    for call in calls {
        within(DEADLINE, send(&mut client, name, call, password)).await?;
    }
    Ok(())
}

async fn send(client: &mut Client, name: &str, call: &UserCall, password: Option<&String>) -> Result<(), Error> {
    let (role, password) = (role_of(name), || password.ok_or(Error::InvalidArgs("no password".to_owned())));
    match call {
        UserCall::AddRole => client.role_add(role).await.map(drop),
        UserCall::Grant(grant) => {
            let key = grant.key.clone();
            let permission = if grant.access == Some(Access::ReadWrite) {
                Permission::read_write(key)
            } else {
                Permission::read(key)
            };
            client.role_grant_permission(role, permission.with_range_end(grant.range_end.clone())).await.map(drop)
        }
        UserCall::Revoke(grant) => {
            let range = RoleRevokePermissionOptions::new().with_range_end(grant.range_end.clone());
            client.role_revoke_permission(role, grant.key.clone(), Some(range)).await.map(drop)
        }
        UserCall::AddUser => client.user_add(name, password()?, None).await.map(drop),
        UserCall::SetPassword => client.user_change_password(name, password()?).await.map(drop),
        UserCall::GrantRole => client.user_grant_role(name, role).await.map(drop),
        UserCall::RevokeRole(other) => client.user_revoke_role(name, other).await.map(drop),
        UserCall::DeleteUser => client.user_delete(name).await.map(drop),
        UserCall::DeleteRole => client.role_delete(role).await.map(drop),
    }
}

"""Who may do what: callers, tenants, agents, end users, limits on requests, gates, rules and quotas."""

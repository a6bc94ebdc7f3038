name: analytics
profile: analytics

flags:
  send_anonymous_usage_stats: false

on-run-start:
  - create table if not exists {{ target.schema }}.lumen_cursors (model text primary key, saved_cursor text not null)

-- Reads the table of a shared filter, which is laid out as in algorithms/filter.rs. This file comes before
-- check.lua and before filter.lua.
-- Globals are slow to reach.
local call, unpack_struct, search = redis.call, struct.unpack, string.find

-- The bytes of a fingerprint and of a bucket.
local PRINT, BUCKET = 6, 24
-- This is twice what the lowest error rate needs. It keeps a damaged label from stalling the server.
local MAX_HASHES = 60

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The server's identity, or nil on a replica. It changes with every restart and promotion, which is
-- when writes can be lost.
local function server()
  local info = redis.pcall('INFO', 'replication')
  if type(info) ~= 'string' then info = '' end
  if info:find('role:slave', 1, true) then return nil end
  -- Where scripts get no INFO, the place of their interpreter in memory stands in, as each process gets a
  -- random one.
  return info:match('master_replid:(%x+)') or tostring(string) .. tostring(struct.pack)
end

-- Like `call`, but nil if the key holds another type of value.
local function read(...)
  local reply = redis.pcall(...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if not reply.err:find('WRONGTYPE', 1, true) then return call(...) end
end

-- Describes the table at `key`, or returns nil unless it is there and whole.
local function open(key, label)
  if not label then return nil end
  local kind, bytes, hashes = label:match('^(%l+):(%d+):(%d+)$')
  if kind ~= 'bloom' and (kind ~= 'cuckoo' or bytes % BUCKET ~= 0) then return nil end
  bytes, hashes = tonumber(bytes), tonumber(hashes)
  if bytes == 0 or hashes > MAX_HASHES or read('STRLEN', key) ~= bytes then return nil end
  return { key = key, bloom = kind == 'bloom', bits = bytes * 8, buckets = bytes / BUCKET, hashes = hashes }
end

-- Where the fingerprint `mark` is in the bytes of one bucket, from 1; or nil.
local function position(slots, mark)
  local at = search(slots, mark, 1, true)
  -- The bytes of two neighbouring slots may look like it too.
  while at and at % PRINT ~= 1 do at = search(slots, mark, at + 1, true) end
  return at
end

local ABSENT, MAYBE, REBUILDING, UNBUILT = 0, 1, 2, 3

-- Why the filter cannot rule ids out, if it cannot. `state` is its key, and `t` its open table.
local function unready(state, t, built_on)
  local this_server = server()
  if t and built_on == this_server then return nil end
  local began_on, lease = unpack(read('HMGET', state, 'began_on', 'lease') or {})
  return began_on == this_server and (tonumber(lease) or 0) > now_ms() and REBUILDING or UNBUILT
end


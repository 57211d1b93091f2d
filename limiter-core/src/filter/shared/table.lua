-- Reads the table of a shared filter, which is laid out as in algorithms/filter.rs. This file comes before
-- check.lua and before filter.lua.
local call = redis.call

local PRINT, BUCKET, FREE = 6, 24, '\0\0\0\0\0\0'
-- This is twice what the lowest error rate needs. It keeps a damaged label from stalling the server.
local MAX_HASHES = 60

-- Some servers would write a round number in exponent form.
local function int(number) return string.format('%d', number) end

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

-- Whether `visit` holds for each of the id's bits.
local function all_bits(t, id, visit)
  local a, b = struct.unpack('>I6I6', id)
  local at, step = a % t.bits, b % t.bits
  for round = 1, t.hashes do
    if not visit(int(at)) then return false end
    at, step = (at + step) % t.bits, (step + round) % t.bits
  end
  return true
end

local function other(t, bucket, mark)
  return (struct.unpack('>I6', mark) % t.buckets + t.buckets - bucket) % t.buckets
end

-- An id's fingerprint and its two buckets.
local function candidates(t, id)
  local mark, first = id:sub(PRINT + 1), struct.unpack('>I6', id) % t.buckets
  if mark == FREE then mark = '\0\0\0\0\0\1' end
  return mark, first, other(t, first, mark)
end

-- The offset of the slot that holds `mark`, and the bucket's bytes.
local function find(t, bucket, mark)
  local start = bucket * BUCKET
  local slots = call('GETRANGE', t.key, int(start), int(start + BUCKET - 1))
  for at = 0, BUCKET - PRINT, PRINT do
    if slots:sub(at + 1, at + PRINT) == mark then return start + at, slots end
  end
  return nil, slots
end

local function locate(t, id)
  local mark, first, second = candidates(t, id)
  return find(t, first, mark) or (find(t, second, mark))
end

local function contains(t, id)
  if not t.bloom then return locate(t, id) ~= nil end
  return all_bits(t, id, function(at) return call('GETBIT', t.key, at) == 1 end)
end

local ABSENT, MAYBE, REBUILDING, UNBUILT = 0, 1, 2, 3

-- Why the filter cannot rule ids out, if it cannot. `state` is its key, and `t` its open table.
local function unready(state, t, built_on)
  local this_server = server()
  if t and built_on == this_server then return nil end
  local began_on, lease = unpack(read('HMGET', state, 'began_on', 'lease') or {})
  return began_on == this_server and (tonumber(lease) or 0) > now_ms() and REBUILDING or UNBUILT
end


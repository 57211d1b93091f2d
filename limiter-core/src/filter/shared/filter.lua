-- A shared filter. ARGV[1] names the operation; each does a bounded amount of work.
-- The tables are laid out as in algorithms/filter.rs.
local STATE, TABLE, NEXT, JOURNAL = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local call = redis.call

local PRINT, BUCKET, FREE = 6, 24, '\0\0\0\0\0\0'
local MAX_KICKS = 500
-- This is twice what the lowest error rate needs. It keeps a damaged label from stalling the server.
local MAX_HASHES = 60
local MAX_SCAN_MS = 3600000
-- A rebuild adds this entry, which is no id, to the journal. If it goes missing, so did the journal.
local WITNESS = 'rebuild'

-- Some servers would write a round number in exponent form.
local function int(number) return string.format('%d', number) end

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The server's identity, or nil on a replica. It changes with every restart and promotion, which is
-- when writes can be lost.
local function server()
  local info = call('INFO', 'replication')
  return info:find('role:master', 1, true) and info:match('master_replid:(%x+)')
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

-- Returns the number of kicks that the insertion took, or false if the table is full and so has
-- lost an id.
local function insert(t, id)
  if t.bloom then return all_bits(t, id, function(at) return call('SETBIT', t.key, at, 1) end) and 0 end
  if locate(t, id) then return 0 end
  local mark, bucket, second = candidates(t, id)
  local free, slots = find(t, bucket, FREE)
  free = free or find(t, second, FREE)
  for kicks = 0, MAX_KICKS do
    if free then
      call('SETRANGE', t.key, int(free), mark)
      return kicks
    end
    local at = (math.random(BUCKET / PRINT) - 1) * PRINT
    call('SETRANGE', t.key, int(bucket * BUCKET + at), mark)
    mark = slots:sub(at + 1, at + PRINT)
    bucket = other(t, bucket, mark)
    free, slots = find(t, bucket, FREE)
  end
  return false
end

-- The token stays, to tell an earlier rebuild that it was superseded.
local function end_rebuild()
  call('HDEL', STATE, 'began', 'began_on', 'next', 'lease')
  call('DEL', NEXT)
  call('ZREM', JOURNAL, WITNESS)
end

local function journal(id, now, window)
  call('ZADD', JOURNAL, 'GT', int(now + window), id)
end

-- Why the rebuild that holds `token` cannot go on, if it cannot.
local function obstacle(token)
  local holder, began_on = unpack(call('HMGET', STATE, 'token', 'began_on'))
  if holder and holder ~= token then return { 'superseded', 0 } end
  if not began_on or began_on ~= server() or not call('ZSCORE', JOURNAL, WITNESS) then return { 'interrupted', 0 } end
end

local ABSENT, MAYBE, REBUILDING, UNBUILT = 0, 1, 2, 3

-- Why the filter cannot rule ids out, if it cannot. `t` is the open table.
local function unready(t, built_on)
  local this_server = server()
  if t and built_on == this_server then return nil end
  local began_on, lease = unpack(read('HMGET', STATE, 'began_on', 'lease') or {})
  return began_on == this_server and (tonumber(lease) or 0) > now_ms() and REBUILDING or UNBUILT
end

local operation = ARGV[1]

-- Foreign data would fail every write for good, whereas a lost key is mended by a rebuild.
if operation ~= 'check' then
  if read('HGET', STATE, 'token') == nil then call('DEL', STATE) end
  if read('ZSCORE', JOURNAL, WITNESS) == nil then call('DEL', JOURNAL) end
end

if operation == 'check' then
  local label, built_on = unpack(read('HMGET', STATE, 'table', 'built_on') or {})
  local t = open(TABLE, label)
  local found = t and contains(t, ARGV[2])
  -- "Maybe" is always safe, so it needs the server's identity only if the caller asks for that.
  if found and ARGV[3] == '0' then return MAYBE end
  return unready(t, built_on) or (found and MAYBE or ABSENT)

elseif operation == 'add' then
  local id, now = ARGV[2], now_ms()
  local label, next_label, began = unpack(call('HMGET', STATE, 'table', 'next', 'began'))
  -- The first write is one that a full server refuses.
  journal(id, now, ARGV[3])
  local upcoming = open(NEXT, next_label)
  if began and (now - (tonumber(began) or 0) > MAX_SCAN_MS or (upcoming and not insert(upcoming, id))) then
    end_rebuild()
    began = nil
  end
  local old = call('ZRANGEBYSCORE', JOURNAL, '-inf', '(' .. (began or int(now)), 'LIMIT', 0, 16)
  if #old > 0 then call('ZREM', JOURNAL, unpack(old)) end
  local t = open(TABLE, label)
  if t and not insert(t, id) then
    call('HDEL', STATE, 'table')
    return 0
  end
  return 1

elseif operation == 'remove' then
  local t = open(TABLE, call('HGET', STATE, 'table'))
  if t and t.bloom then return 0 end
  call('ZREM', JOURNAL, ARGV[2])
  local at = t and locate(t, ARGV[2])
  if not at then return 0 end
  call('SETRANGE', TABLE, int(at), FREE)
  return 1

elseif operation == 'lost' then
  -- ARGV has each id, its commit window, and whether it is new. Deleting comes first, so that a
  -- full server runs all of this.
  end_rebuild()
  local now, t = now_ms(), open(TABLE, call('HGET', STATE, 'table'))
  for index = 2, #ARGV, 3 do
    local id = ARGV[index]
    if ARGV[index + 2] == '1' or not (t and contains(t, id)) then call('HDEL', STATE, 'table') end
    journal(id, now, ARGV[index + 1])
  end

elseif operation == 'begin' then
  -- ARGV has the token, the lease, and whether to begin only if nobody has built or is building.
  local label, built_on = unpack(call('HMGET', STATE, 'table', 'built_on'))
  if ARGV[4] == '1' and unready(open(TABLE, label), built_on) ~= UNBUILT then return 0 end
  local now = now_ms()
  call('HSET', STATE, 'token', ARGV[2], 'began', int(now), 'began_on', server() or '', 'lease', int(now + ARGV[3]))
  call('HDEL', STATE, 'next')
  call('DEL', NEXT)
  call('ZADD', JOURNAL, '+inf', WITNESS)
  return 1

elseif operation == 'renew' then
  -- ARGV has the token, the lease, and whether the scan has begun.
  local refusal, now = obstacle(ARGV[2]), now_ms()
  if refusal then return refusal end
  call('HSET', STATE, 'lease', int(now + ARGV[3]))
  if ARGV[4] == '0' then call('HSET', STATE, 'began', int(now)) end
  return { 'ok', 0 }

elseif operation == 'upload' then
  local refusal = obstacle(ARGV[2])
  if refusal then return refusal end
  if call('STRLEN', NEXT) ~= tonumber(ARGV[3]) then return { 'interrupted', 0 } end
  call('SETRANGE', NEXT, ARGV[3], ARGV[4])
  return { 'ok', 0 }

elseif operation == 'merge' then
  -- Copies a page of the journal to the uploaded table, and publishes that after the last page.
  local refusal, upcoming = obstacle(ARGV[2]), open(NEXT, ARGV[3])
  if refusal or not upcoming then return refusal or { 'interrupted', 0 } end
  -- From now on adds write to both tables, so the scan need not see them.
  call('HSET', STATE, 'next', ARGV[3])
  local began, began_on = unpack(call('HMGET', STATE, 'began', 'began_on'))
  local cursor, page = unpack(call('ZSCAN', JOURNAL, ARGV[4], 'COUNT', 100))
  local kicked = 0
  for index = 1, #page, 2 do
    local id = page[index]
    if id ~= WITNESS and tonumber(page[index + 1]) >= tonumber(began) then
      local kicks = insert(upcoming, id)
      kicked = kicked + (kicks or math.huge)
      -- A table that takes this many kicks is well past its capacity.
      if kicked > 8 * MAX_KICKS then
        end_rebuild()
        return { 'full', 0 }
      end
    end
  end
  if cursor == '0' then
    call('RENAME', NEXT, TABLE)
    call('HSET', STATE, 'table', ARGV[3], 'built_on', began_on)
    end_rebuild()
  end
  return { 'ok', cursor }

elseif operation == 'abandon' then
  if call('HGET', STATE, 'token') == ARGV[2] then end_rebuild() end
end

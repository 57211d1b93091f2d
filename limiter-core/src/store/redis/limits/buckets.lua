-- Token and leaky buckets, and receipts. This mirrors algorithms/bucket.rs, and buckets_tests.rs holds
-- the two together.
--
-- Lua counts in doubles, so a time is a pair of exact integers: whole microseconds, and a part of
-- the next one in ticks.
--
-- A value: when it was written, the backlog then (microseconds and a fraction of one), and its
-- quota (microseconds per token and per whole bucket). A faster pace for the excess may follow.
--
-- Tokens that are leased count in the backlog, and it does not drain below them until the leases end. The
-- first release knows nothing of that, and drains whatever it reads. So the stored backlog has a deposit
-- on top, which it would take that long to drain. In place of a pace there is then a MARK: the tokens held,
-- the milliseconds until the leases end, and the deposit. The first release reads it as a pace too slow
-- to matter, and drops it when it writes, so that the deposit counts as spent.
local VALUE, VALUE_SIZE = '<I7I7ddd', 38
-- A receipt holds the serial number of the last request that ran with it, for this many seconds.
local RECEIPT_LIFETIME = '3600'
local MARK, MARK_END, MARK_FROM = '<I7B', 0x7e, 2 ^ 993
-- A mark has 25 bits for tokens, 9 for milliseconds, and 19 for the deposit in microseconds.
local MAX_HELD, MAX_LEASE_TIME = 2 ^ 25 - 1, 500000
local MAX_BACKLOG = 4611686018427387

-- By key: the part of its backlog that is under a microsecond, its pace, and when it was to be full if
-- its expiry may be kept.
local parts, paces, was_full = {}, {}, {}
-- By key with leases: their tokens, when the last one ends, and the least backlog that a request has found.
local held, held_until, lowest = {}, {}, {}

local function bucket_action(op, kind, ticks, interval, room, whole, part, bound, bound_part)
  return {
    op = op, backdate = kind == BACKDATED, ticks = ticks, interval = interval, room = room,
    whole = whole, part = part, bound = bound, bound_part = bound_part, size = false,
    -- A key expires at the first multiple of this after it is full. Most writes then leave the
    -- expiry as it is, which halves their cost.
    grain = math.max(floor(math.min(16 * interval, room / 8)), 1000000),
  }
end

-- Keeps the tokens spent when a key moves to the quota of `action`.
local function carry_over(backlog, interval, room, pace, action)
  local beyond = math.max(backlog - room, 0)
  local spent = ((backlog - beyond) / interval + beyond / pace) * action.interval
  pace = math.min(beyond > 0 and pace or interval, action.interval)
  if spent > action.room then
    spent = math.min(action.room + (spent - action.room) / action.interval * pace, MAX_BACKLOG)
  end
  return floor(spent), math.min(math.ceil(spent % 1 * action.ticks), action.ticks - 1), pace
end

-- Returns the backlog of key `k` now, under the quota of `action`. A receipt echoes its serial number.
local function open(k, action)
  if action.op == RECEIPT then return action.whole, 0 end
  local owner, value = owners[k], stored[k]
  local elapsed, whole, fraction, interval, room, pace, is_long = 0
  if owner then
    whole, fraction = wholes[k], parts[k] / owner.ticks
    interval, room, pace = owner.interval, owner.room, paces[k]
  elseif value and (#value == VALUE_SIZE or #value == VALUE_SIZE + 8) then
    local written
    written, whole, fraction, interval, room = unpack_struct(VALUE, value)
    if #value > VALUE_SIZE then pace = unpack_struct('<d', value, VALUE_SIZE + 1) end
    elapsed = now - written
    -- The clock stepped back. Restamping lets the bucket refill from now on.
    if elapsed < 0 then elapsed, dirty[k] = 0, true end
    if pace and pace >= MARK_FROM then
      local mark = unpack_struct(MARK, value, VALUE_SIZE + 1)
      local ends = (floor((now - elapsed) / 1000) + floor(mark / 2 ^ 19) % 512) * 1000
      if now < ends then whole, held[k], held_until[k] = whole - mark % 2 ^ 19, floor(mark / 2 ^ 28), ends end
      pace, is_long = nil, true
    end
  end
  owners[k] = action
  local is_same_quota = interval == action.interval and room == action.room
  if not is_same_quota then
    was_full[k] = nil
  elseif not (owner or pace or is_long or dirty[k]) then
    was_full[k] = now + whole - elapsed
  end
  -- Absent, full again, or not a value of ours.
  if not (whole and whole - elapsed + fraction > 0 and whole <= MAX_BACKLOG and fraction >= 0
      and fraction < 1 and interval > 0 and room > 0 and (not pace or pace > 0)) then
    return 0, 0
  end
  local part
  if is_same_quota then
    whole, part = whole - elapsed, fraction > 0 and floor(fraction * action.ticks + 0.5) or 0
  else
    -- Nobody knows when the quota changed. Backdating takes it to be just after the last write.
    local before = action.backdate and 0 or elapsed
    whole, part, pace = carry_over(whole - before + fraction, interval, room, pace or interval, action)
    whole, dirty[k] = whole - (elapsed - before), true
    if whole < 0 then whole, part = 0, 0 end
  end
  if pace or paces[k] then
    local exceeds = whole + part / action.ticks > action.room
    paces[k] = pace and pace < action.interval and exceeds and pace or nil
  end
  return whole, part
end

-- The backlog `whole` and `part` of key `k`, or its leased tokens if those are more.
local function above_held(k, action, whole, part)
  local least = math.ceil(math.min(held[k] * action.interval, action.room))
  if whole < least then return least, 0 end
  return whole, part
end

-- Adds to the backlog of key `k`, which stays from 0 to MAX_BACKLOG. A microsecond has `ticks`.
local function add(k, whole, part, ticks)
  whole, part = wholes[k] + whole, parts[k] + part
  if part >= ticks then
    whole, part = whole + 1, part - ticks
  elseif part < 0 then
    whole, part = whole - 1, part + ticks
  end
  if whole < 0 then
    whole, part = 0, 0
  elseif whole >= MAX_BACKLOG then
    whole, part = MAX_BACKLOG, 0
  end
  wholes[k], parts[k], dirty[k] = whole, part, true
end

local function correct(k, action)
  local op, whole, part, left = action.op, action.whole, action.part, action.bound - now
  if op == UNDO then
    if left < whole or (left == whole and action.bound_part < part) then
      whole, part = left, action.bound_part
    end
    if whole >= 0 then add(k, -whole, -part, action.ticks) end
  elseif op == LEAVE then
    if left == wholes[k] and action.bound_part == parts[k] then add(k, -whole, -part, action.ticks) end
  elseif op == DEBIT then
    add(k, whole, part, action.ticks)
  elseif op == REFUND then
    add(k, -whole, -part, action.ticks)
  elseif op == RESET then
    wholes[k], parts[k], dirty[k], held[k] = 0, 0, true, nil
  elseif op == RAISE then
    if whole > wholes[k] then wholes[k], parts[k], dirty[k] = whole, part, true end
  elseif op == RECEIPT then
    -- It is written before any bucket, so a server that refuses writes applies nothing.
    stored[k] = string.format('%.0f', whole)
    call('SETEX', KEYS[k], RECEIPT_LIFETIME, stored[k])
  end
end

local function save_bucket(k)
  local whole, part, action = wholes[k], parts[k], owners[k]
  local extra = paces[k] and pack('<d', paces[k])
  if held[k] then
    whole, part = above_held(k, action, whole, part)
    local lasts = math.ceil(held_until[k] / 1000) - floor(now / 1000)
    local enough = above_held(k, action, 0, 0) + held_until[k] - now
    local deposit = math.max(enough - whole, 0)
    if whole + deposit < action.room then
      extra = pack(MARK, (held[k] * 512 + lasts) * 2 ^ 19 + deposit, MARK_END)
    else
      -- The first release would use a mark as the pace of a backlog beyond the bucket's room. Without one, the
      -- deposit must be enough even if this call's charges are given back.
      deposit = math.max(deposit, enough - (lowest[k] or whole))
    end
    whole = whole + deposit
  end
  if whole + part == 0 then return delete(k) end
  local value = pack(VALUE, now, whole, part / action.ticks, action.interval, action.room)
  local full, grain, before = now + whole, action.grain, was_full[k]
  local expiry = full - full % grain + grain
  -- If this fails, so will SETEX, unless it is only the ACL that lacks SETRANGE.
  local kept = before and before < expiry and before >= expiry - grain
    and type(try('SETRANGE', KEYS[k], '0', value)) == 'number'
  if not kept then write(k, extra and value .. extra or value, expiry) end
end


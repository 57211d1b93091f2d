-- Sliding windows, calendar quotas, places in flight and bans. This mirrors algorithms/tally.rs, and
-- tallies_tests.rs holds the two together.
--
-- A value is doubles: its entries, earliest first, and then a TRAILER. An entry is an expiry and a
-- number of tokens, and for a place also its id. The trailer has the tokens spent, the position of the
-- first entry that counts, and a time until which the key is sure to live.
--
-- Lua hashes every string that it makes, which for a long window costs more than all else. So a charge
-- unpacks only the entries at the two ends, and overwrites only the end of the value.
local TRAILER, TRAILER_SIZE = '<ddd', 24
local WINDOW_ENTRIES, MAX_ENTRIES, MAX_USED, BAN_WEIGHT = 128, 256, 2 ^ 50, 1024
local NEVER = 2 ^ 53 - 1
local sub = string.sub

-- By key, its entries are the bytes `firsts` to `lasts` of `lists`, and then those of `tails`. `expiries`
-- has that of the last entry. `lives` is the trailer's time, for as long as `lists` is the stored value.
local lists, firsts, lasts, tails, expiries, lives = {}, {}, {}, {}, {}, {}
-- By key: its entries beyond the horizon of the action that last opened it, and their tokens.
local later, later_used = {}, {}
-- By key: the positions in `lists` of the places that have been freed.
local freed = {}

-- `a` to `d` are the starts of four periods in a row, of which the sender takes the second to be now.
local function period_end(time, period, a, b, c, d)
  -- A sender whose clock is over a period off learns of that from the reply.
  if time < a or time >= d then return b + (floor((time - b) / period) + 1) * period end
  return time < b and b or time < c and c or d
end

local function tally_action(op, kind, amount, bound, period, a, b, c, d)
  local expiry, horizon, eighth = period > 0 and now + period or NEVER, NEVER, floor(period / 8)
  if kind == CALENDAR then
    expiry, horizon = period_end(now, period, a, b, c, d), period_end(now + eighth, period, a, b, c, d)
  elseif kind == WINDOW then
    horizon = expiry + eighth
  end
  return {
    op = op, whole = amount, bound = bound, expiry = expiry, horizon = horizon,
    size = kind == PLACES and 24 or 16, entry_size = kind == WINDOW and a or 0,
    -- A window's key lives this much longer than it must, so that most writes leave its expiry as it is.
    grace = kind == WINDOW and eighth or 0,
    ban = op == BAN and { length = a, ends = b, memory = c },
  }
end

-- The entries of key `k`, packed.
local function entries(k)
  if not freed[k] then return sub(lists[k], firsts[k], lasts[k]) .. tails[k] end
  local positions, kept, first = {}, {}, firsts[k]
  for at in pairs(freed[k]) do positions[#positions + 1] = at end
  table.sort(positions)
  for index, at in ipairs(positions) do kept[index], first = sub(lists[k], first, at - 1), at + 24 end
  return table.concat(kept) .. sub(lists[k], first, lasts[k]) .. tails[k]
end

local function set_entries(k, list, used)
  lists[k], firsts[k], lasts[k], tails[k], lives[k], wholes[k], dirty[k] = list, 1, #list, '', false, used, true
  freed[k] = nil
  expiries[k] = list == '' and 0 or unpack_struct('<d', list, #list - owners[k].size + 1)
end

-- Takes `list` for the entries of key `k`, but for those that have expired.
local function load_entries(k, list, first, last, used, size)
  local expiry, tokens = 0
  while first < last do
    expiry, tokens = unpack_struct('<dd', list, first)
    if expiry > now then break end
    used, first = used - tokens, first + size
  end
  if first + size < last then expiry = unpack_struct('<d', list, last - size + 1) end
  if not (first < last and used > 0 and expiry > now) then first, used, expiry = last + 1, 0, 0 end
  lists[k], firsts[k], lasts[k], tails[k], expiries[k], wholes[k] = list, first, last, '', expiry, used
end

-- Neither this nor `restore_later` is a reason to write the key.
local function set_later_aside(k, horizon, size)
  local list, used, was_dirty = entries(k), 0, dirty[k]
  local last = #list
  while last > 0 do
    local expiry, tokens = unpack_struct('<dd', list, last - size + 1)
    if expiry <= horizon then break end
    used, last = used + tokens, last - size
  end
  set_entries(k, sub(list, 1, last), last > 0 and wholes[k] - used or 0)
  later[k], later_used[k], dirty[k] = sub(list, last + 1), used, was_dirty
end

local function restore_later(k)
  local was_dirty = dirty[k]
  set_entries(k, entries(k) .. later[k], wholes[k] + later_used[k])
  later[k], dirty[k] = nil, was_dirty
end

-- Whether key `k` has numbers that a reply or an expiry can be made from. Those of a damaged value would fail the
-- call, and with it every other key's charge. Entries are not checked as they are read, so this is asked at each exit.
local function is_sound(k)
  local used, expiry = wholes[k], expiries[k]
  return used > 0 and used < NEVER and expiry > now and expiry <= NEVER and used % 1 + expiry % 1 == 0
end

-- Returns the tokens that key `k` has spent now.
local function open_tally(k, action)
  local size, value = action.size, stored[k]
  owners[k] = action
  if not lists[k] then
    local last, used, first, live = value and #value - TRAILER_SIZE
    if last and last > 0 and last % size == 0 then used, first, live = unpack_struct(TRAILER, value, last + 1) end
    if used and used < NEVER and first % size == 1 and first > 0 then
      load_entries(k, value, first, last, used, size)
      lives[k] = live
    else
      -- Absent, or not a value of ours.
      lists[k], firsts[k], lasts[k], tails[k], expiries[k], wholes[k] = '', 1, 0, '', 0, 0
    end
  end
  if later[k] then restore_later(k) end
  if expiries[k] > action.horizon then set_later_aside(k, action.horizon, size) end
  if wholes[k] ~= 0 and not is_sound(k) then set_entries(k, '', 0) end
  return wholes[k]
end

local function merge_small_entries(k)
  local list, merged, small = entries(k), {}, 2 * math.ceil(wholes[k] / WINDOW_ENTRIES)
  local before
  for at = 1, #list, 16 do
    local expiry, tokens = unpack_struct('<dd', list, at)
    local joins = before and before + tokens <= small
    before = joins and before + tokens or tokens
    merged[joins and #merged or #merged + 1] = pack('<dd', expiry, before)
  end
  set_entries(k, table.concat(merged), wholes[k])
end

-- Spends `tokens`, whether they fit or not. `id` is set for a place.
local function take_tokens(k, action, tokens, id)
  local used, tail, expiry = wholes[k], tails[k], action.expiry
  if tokens > MAX_USED - used then tokens = MAX_USED - used end
  if tokens <= 0 then return end
  wholes[k], dirty[k] = used + tokens, true
  if id then
    tails[k], expiries[k] = tail .. pack('<ddd', expiry, tokens, id), expiry
    return
  end
  if used > 0 and (expiries[k] >= expiry or action.entry_size > 1) then
    local last = tail == '' and unpack_struct('<d', lists[k], lasts[k] - 7) or unpack_struct('<d', tail, #tail - 7)
    if expiries[k] >= expiry or last < action.entry_size then
      if tail == '' then lasts[k] = lasts[k] - 16 else tail = sub(tail, 1, -17) end
      if expiries[k] > expiry then expiry = expiries[k] end
      tokens = tokens + last
    end
  end
  tails[k], expiries[k] = tail .. pack('<dd', expiry, tokens), expiry
  if lasts[k] - firsts[k] + #tail + 17 >= 16 * MAX_ENTRIES then merge_small_entries(k) end
end

-- Takes at most `tokens` out of the entry at `at` in `list`, which has the entries of key `k`. Returns how
-- many that was.
local function give_back(k, list, at, tokens)
  local own = unpack_struct('<d', list, at + 8)
  if tokens < own then
    list = sub(list, 1, at + 7) .. pack('<d', own - tokens) .. sub(list, at + 16)
  else
    list, tokens = sub(list, 1, at - 1) .. sub(list, at + owners[k].size), own
  end
  set_entries(k, list, list == '' and 0 or wholes[k] - tokens)
  return tokens
end

-- Where the place `id` starts in `list`, from `first` to `last`.
local function find_place(list, first, last, id)
  if first < last and unpack_struct('<d', list, first + 16) == id then return first end
  local mark, at = pack('<d', id), first
  repeat at = string.find(list, mark, at + 1, true) until not at or at % 24 == 17
  return at and at < last and at - 16
end

-- The list is copied only when it is saved, however many places a call frees.
local function free_place(k, id)
  local list, tail, own = lists[k], tails[k], freed[k]
  local at = find_place(list, firsts[k], lasts[k], id)
  if at and not (own and own[at]) then
    wholes[k], dirty[k] = wholes[k] - unpack_struct('<d', list, at + 8), true
    if own then own[at] = true else freed[k] = { [at] = true } end
  elseif tail ~= '' then
    at = find_place(tail, 1, #tail, id)
    if at then wholes[k], tails[k] = wholes[k] - unpack_struct('<d', tail, at + 8), sub(tail, 1, at - 1) .. sub(tail, at + 24) end
  end
end

local function correct_tally(k, action, id)
  local op, amount = action.op, action.whole
  if id and (op == DEBIT or op == UNDO) then
    free_place(k, id)
    if op == DEBIT then take_tokens(k, action, amount, id) end
  elseif op == RESET then
    set_entries(k, '', 0)
    later[k] = nil
  elseif op == DEBIT or op == RAISE then
    take_tokens(k, action, op == RAISE and amount - wholes[k] or amount)
  elseif op == REFUND then
    while amount > 0 and wholes[k] > 0 do amount = amount - give_back(k, entries(k), 1, amount) end
  elseif (op == UNDO or op == LEAVE) and action.bound > now then
    -- The charge is in the first entry that does not expire before it, which is near the end.
    local list = entries(k)
    local at = #list + 1
    while at > 1 and unpack_struct('<d', list, at - 16) >= action.bound do at = at - 16 end
    if at <= #list then give_back(k, list, at, amount) end
  elseif op == BAN and wholes[k] < BAN_WEIGHT then
    local ends = action.ban.ends > 0 and action.ban.ends or now + action.ban.length
    load_entries(k, pack('<dddd', ends, BAN_WEIGHT, ends + action.ban.memory, amount), 1, 32, BAN_WEIGHT + amount, 16)
    lives[k], dirty[k] = false, true
  end
end

-- The three times of `Timing`, for a key that is not one of places.
local function timing(k, action)
  local left, lifetime = wholes[k], action.expiry < NEVER and action.expiry - now or 0
  if not is_sound(k) then return 0, 0, lifetime end
  local tolerance, expiry, tokens = action.op <= TAKE and action.bound or NEVER
  local list, at, last = lists[k], firsts[k], lasts[k]
  for _ = 1, (last - at + 1 + #tails[k]) / 16 do
    if at > last then list, at, last = tails[k], 1, NEVER end
    expiry, tokens, at = unpack_struct('<dd', list, at)
    left = left - tokens
    if left <= tolerance then break end
  end
  if not (expiry and expiry > now and expiry <= NEVER and expiry % 1 == 0) then expiry = expiries[k] end
  return expiry - now, expiries[k] - now, lifetime
end

local function save_tally(k)
  if later[k] then restore_later(k) elseif freed[k] and wholes[k] > 0 then set_entries(k, entries(k), wholes[k]) end
  local used, expiry, first, last, live = wholes[k], expiries[k], firsts[k], lasts[k], lives[k]
  if not is_sound(k) then return delete(k) end
  -- The entries that have expired may take up to about a fifth of the value.
  local kept = live and live >= expiry and first < 64 + last / 5
    and type(try('SETRANGE', KEYS[k], digits(last), tails[k] .. pack(TRAILER, used, first, live))) == 'number'
  if not kept then
    live = expiry + owners[k].grace
    write(k, sub(lists[k], first, last) .. tails[k] .. pack(TRAILER, used, 1, live), live)
  end
end


return tally_action, open_tally, take_tokens, correct_tally, timing, save_tally
